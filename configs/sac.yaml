# Soft actor-critic on Pendulum-v1
total_steps: 20000
cpu_threads: 1
model:
  class_path: lightmeta.SAC
  init_args:
    learning_rate: 1.0e-3
    normalize_observations: true
    normalize_returns: true
    temperature: 0.01
    hidden_sizes: [64, 64]
    batch_size: 256
    warmup_steps: 1000
data:
  env: Pendulum-v1
  num_envs: 2
  batches_per_epoch: 50
