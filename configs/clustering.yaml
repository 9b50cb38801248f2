# Clusters of the point robot's random walks, for data.clusters
total_steps: 100000
cpu_threads: 1
model:
  class_path: lightmeta.TrajectoryClustering
  init_args:
    learning_rate: 3.0e-3
    warmup_steps: 10000
    updates_per_step: 0.02
data:
  env: PointRobot
  episodes_per_trial: 1  # The episodes of a trial start apart, and would share a label.
  num_envs: 256
  batches_per_epoch: 20
