# RL² on GridNavi
total_steps: 3000000
cpu_threads: 1
model:
  class_path: lightmeta.RL2
  init_args:
    discount: 0.85
    gae_lambda: 0.45
    learning_rate: 3.0e-3
    learning_rate_decay_steps: 3000000
    max_grad_norm: 0.5
    normalize_observations: true
    normalize_returns: true
    epochs: 2
    batch_size: 1920
    discrete_entropy_weight: 0.1
data:
  env: GridNavi
  num_envs: 64
  batches_per_epoch: 25
