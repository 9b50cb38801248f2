# A temporal difference model on the open plane
total_steps: 60000
cpu_threads: 1
model:
  class_path: lightmeta.TDM
  init_args:
    learning_rate: 2.0e-3
    learning_rate_decay_steps: 60000
    warmup_steps: 3000
    updates_per_step: 0.1
data:
  env: GoalPoint
  num_envs: 32
  batches_per_epoch: 25
