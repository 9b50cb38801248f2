# PEARL from images, on the point robot with its goal hidden
total_steps: 350000
cpu_threads: 1
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.8
    learning_rate: 2.0e-3
    learning_rate_decay_steps: 350000
    normalize_observations: true
    normalize_returns: true
    warmup_steps: 4000
    replay_capacity: 40000
    updates_per_step: 0.025
    target_rate: 0.02
    temperature: 0.05
    latent_size: 16
    tasks_per_batch: 16
    steps_per_task: 8
    context_size: 20
    kl_weight: 3.0e-5
    reward_prediction_weight: 1.0
    image_encoder:    # no shift, because the exact position is the only clue
      class_path: lightmeta.nn.ConvEncoder
      init_args: {channels: [8, 16, 16], size: 16, max_shift: 0}
data:
  env: PixelPointRobot
  num_envs: 32
  batches_per_epoch: 30
