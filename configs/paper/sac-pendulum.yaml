# Soft actor-critic on Pendulum-v1, at the sizes and rates of Haarnoja et al. (2018)
total_steps: 20000
model:
  class_path: lightmeta.SAC
  init_args:
    hidden_sizes: [256, 256]
    batch_size: 256
    updates_per_step: 1
    discount: 0.99
    learning_rate: 3.0e-4
    target_rate: 0.005
    replay_capacity: 1000000
    warmup_steps: 1000
data:
  env: Pendulum-v1
  num_envs: 1
  batches_per_epoch: 50
