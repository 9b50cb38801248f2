# The default's learner, with the numbers for a million steps
total_steps: 1000000
cpu_threads: 1
model:
  class_path: lightmeta.PredictiveSAC
  init_args:
    hidden_sizes: [192, 192]
    updates_per_step: 0.018
    warmup_steps: 50000
    learning_rate_decay_steps: 1000000
    entropy_decay_steps: 1000000
    sampling:
      class_path: lightmeta.replay.PrioritizedSampling
      init_args: {recency: 3.0, luck_weight: 1.0, luck_decay_steps: 800000}
data:
  env: PointRobot
  num_envs: 260
  steps_per_batch: 8000
  batches_per_epoch: 100
