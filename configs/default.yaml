# The recommended start for any env and any budget
total_steps: 40000
cpu_threads: 1
model:
  class_path: lightmeta.PredictiveSAC
  init_args:
    hidden_sizes: [112, 112]
    updates_per_step: 0.09
    warmup_steps: 2000
    learning_rate_decay_steps: 40000
    entropy_decay_steps: 40000
    sampling:
      class_path: lightmeta.replay.PrioritizedSampling
      init_args: {recency: 3.0, luck_weight: 1.0, luck_decay_steps: 32000}
data:
  env: PointRobot
  num_envs: 52
  steps_per_batch: 320
  batches_per_epoch: 20
