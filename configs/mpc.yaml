# Model-predictive control of Pendulum-v1, through a learned one-step model
total_steps: 6000
cpu_threads: 1
model:
  class_path: lightmeta.MPC
  init_args:
    planner:
      class_path: lightmeta.planners.CEM
      init_args: {horizon: 20, candidates: 64, elites: 8, iterations: 2}
    learning_rate: 3.0e-3
    learning_rate_decay_steps: 6000
    warmup_steps: 1000
data:
  env: Pendulum-v1
  num_envs: 5
  batches_per_epoch: 60
