# A short-sighted temporal difference model, and subgoals that lead round the U-shaped wall
total_steps: 600000
cpu_threads: 1
model:
  class_path: lightmeta.TDM
  init_args:
    planner: {class_path: lightmeta.planners.Subgoals}
    max_steps_left: 3
    goal_radius: 0.06
    future_share: 0.2
    future_steps: 12
    nearby_share: 0.75
    octaves: 4
    hidden_sizes: [128, 128]
    exploration_noise: 0.8
    learning_rate: 3.0e-3
    learning_rate_decay_steps: 600000
    warmup_steps: 100000
    warmup_stickiness: 0.7
    updates_per_step: 0.05
data:
  env: UWall
  num_envs: 128
  batches_per_epoch: 200
