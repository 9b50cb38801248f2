# Distributional SAC with implicit quantiles, on Pendulum-v1
total_steps: 20000
cpu_threads: 1
model:
  class_path: lightmeta.IQN
  init_args:
    discount: 0.98
    learning_rate: 2.0e-3
    learning_rate_decay_steps: 25000
    updates_per_step: 0.5
    target_rate: 0.02
    batch_size: 128
    temperature: 0.01
    normalize_observations: true
    normalize_returns: true
    critic:
      class_path: lightmeta.nn.QuantileCritic
      init_args: {fractions: iqn, quantiles: 8, cosines: 16}
    warmup_steps: 1000
data:
  env: Pendulum-v1
  num_envs: 2
  batches_per_epoch: 28
