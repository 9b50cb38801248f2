# PEARL on the point robot
total_steps: 360000
cpu_threads: 1
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: auto
    learning_rate: 3.0e-3
    learning_rate_decay_steps: 360000
    normalize_observations: true
    normalize_returns: true
    warmup_steps: 4000
    updates_per_step: 0.025
    target_rate: 0.02
    temperature: 0.05
    latent_size: 16
    tasks_per_batch: 32
    steps_per_task: 8
    context_size: 40
    kl_weight: 3.0e-5
    reward_prediction_weight: 1.0
data:
  env: PointRobot
  num_envs: 64
  batches_per_epoch: 50
