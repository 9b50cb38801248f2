# PPO on CartPole-v1
total_steps: 200000
cpu_threads: 1
model:
  class_path: lightmeta.PPO
  init_args:
    learning_rate: 1.0e-3
    learning_rate_decay_steps: 200000
    max_grad_norm: 0.5
    normalize_observations: true
    normalize_returns: true
    epochs: 8
    batch_size: 256
data:
  env: CartPole-v1
  num_envs: 16
  batches_per_epoch: 10
