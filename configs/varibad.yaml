# VariBAD on GridNavi
total_steps: 6000000
cpu_threads: 1
model:
  class_path: lightmeta.VariBAD
  init_args:
    discount: 0.95
    gae_lambda: 0.9
    learning_rate: 2.0e-3
    vae_learning_rate: 3.0e-3
    learning_rate_decay_steps: 7000000
    max_grad_norm: 0.5
    normalize_observations: true
    normalize_returns: true
    epochs: 2
    batch_size: 1920
    discrete_entropy_weight: 0.1
data:
  env: GridNavi
  num_envs: 128
  batches_per_epoch: 25
