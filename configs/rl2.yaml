# RL² on GridNavi
total_steps: 5000000
cpu_threads: 1
model:
  class_path: lightmeta.RL2
  init_args:
    discount: 0.97
    gae_lambda: 0.8
    activation: relu
    learning_rate: 2.0e-3
    learning_rate_decay_steps: 5000000
    max_grad_norm: 0.5
    normalize_observations: true
    normalize_returns: true
    epochs: 2
    batch_size: 1920
    discrete_entropy_weight: 0.1
    continuous_entropy_weight: 0.09    # with less, a search settles on part of the goals
    clipped_gaussian: true    # or the bonus would widen σ until only full moves are left
    entropy_decay_steps: 3300000
data:
  env: GridNavi
  num_envs: 128
  batches_per_epoch: 25
