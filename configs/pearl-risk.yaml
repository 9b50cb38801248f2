# PEARL with a quantile critic under CVaR(0.1), on RiskyPoint
total_steps: 150000
cpu_threads: 1
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.9
    learning_rate: 2.0e-3
    learning_rate_decay_steps: 150000
    normalize_observations: true
    warmup_steps: 4000
    updates_per_step: 0.04
    target_rate: 0.02
    temperature: 0.05
    target_entropy: -4
    latent_size: 4
    tasks_per_batch: 16
    steps_per_task: 12
    context_size: 20
    kl_weight: 0.04    # strong, so that a draw from the prior commits to one side
    reward_prediction_weight: 1.0
    critic:
      class_path: lightmeta.nn.QuantileCritic
      init_args: {quantiles: 20, risk: cvar}
data:
  env: RiskyPoint
  num_envs: 32
  batches_per_epoch: 20
