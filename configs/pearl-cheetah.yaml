# PEARL on cheetah-dir and the other MuJoCo bodies, sized for a CPU (mujoco extra)
total_steps: 1000000
cpu_threads: 1
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.98
    learning_rate: 1.5e-3
    learning_rate_decay_steps: 1000000
    hidden_sizes: [128, 128]
    max_grad_norm: 1.0
    normalize_observations: true
    critic:
      class_path: lightmeta.nn.QCritic
      init_args: {layer_norm: true}
    warmup_steps: 20000
    updates_per_step: 0.1
    target_rate: 0.02
    temperature: 0.2
    tasks_per_batch: 8
    steps_per_task: 32
    context_size: 32
    kl_weight: 0.01
    reward_prediction_weight: 1.0
data:
  env: CheetahDir
  num_envs: 16
  steps_per_batch: 3200
  batches_per_epoch: 260
  val_trials: 16
