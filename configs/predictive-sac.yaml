# Off-policy, with one memory that also predicts; default.yaml's choice up to this budget
total_steps: 1000000
cpu_threads: 1
model:
  class_path: lightmeta.PredictiveSAC
  init_args:
    learning_rate: 1.5e-3
    learning_rate_decay_steps: 1000000
    max_grad_norm: 1.0
    normalize_observations: true
    normalize_returns: true
    hidden_sizes: [96, 96]
    warmup_steps: 100000
    warmup_stickiness: 0.9
    sampling:
      class_path: lightmeta.replay.PrioritizedSampling
      init_args: {recency: 2.0, luck_weight: 1.0, luck_decay_steps: 800000}
    updates_per_step: 0.025
    target_rate: 0.1
    temperature: 0.02
    final_temperature: 0.002
    entropy_decay_steps: 800000
    tune_temperature: false
data:
  env: PointRobot
  num_envs: 256
  steps_per_batch: 8000
  batches_per_epoch: 60
