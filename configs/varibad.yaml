# VariBAD on GridNavi
total_steps: 5000000
cpu_threads: 1
model:
  class_path: lightmeta.VariBAD
  init_args:
    discount: 0.97
    gae_lambda: 0.8
    activation: relu
    learning_rate: 2.0e-3
    vae_learning_rate: 3.0e-3
    vae_steps: 3500000    # a slowing policy could not follow beliefs that still drift
    learning_rate_decay_steps: 5000000
    max_grad_norm: 0.5
    normalize_observations: true
    normalize_returns: true
    epochs: 2
    batch_size: 1920
    discrete_entropy_weight: 0.1
    continuous_entropy_weight: 0.09    # with less, a search settles on part of the goals
    clipped_gaussian: true    # or the bonus would widen σ until only full moves are left
    entropy_decay_steps: 3800000
    vae:
      class_path: lightmeta.nn.BeliefVAE
      init_args: {latent_size: 12, kl_weight: 0.05}
data:
  env: GridNavi
  num_envs: 128
  batches_per_epoch: 25
