# PEARL on cheetah-dir, sized for a CPU (mujoco extra)
total_steps: 100000
cpu_threads: 1
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.98
    learning_rate: 1.0e-3
    hidden_sizes: [128, 128]
    normalize_observations: true
    warmup_steps: 4000
    updates_per_step: 0.25
    target_rate: 0.01
    temperature: 0.2
    tasks_per_batch: 4
    steps_per_task: 64
    context_size: 64
    kl_weight: 0.01
    reward_prediction_weight: 1.0
data:
  env: CheetahDir
  num_envs: 4
  batches_per_epoch: 65
