# PEARL on ant-goal, at the settings of the authors' code; it needs a GPU to be quick
total_steps: 2800000
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.99
    learning_rate: 3.0e-4
    hidden_sizes: [300, 300, 300]
    replay_capacity: 2800000
    warmup_steps: 300000
    updates_per_step: 0.8
    reward_scale: 5
    tune_temperature: false
    tasks_per_batch: 10
    steps_per_task: 256
    context: transitions
    context_size: 256
    context_trials: 1
    next_observation_in_context: false
    kl_weight: 10    # their 1, on a KL that is summed over the 10 tasks
    encoder:
      class_path: lightmeta.nn.ProductEncoder
      init_args: {hidden_sizes: [200, 200, 200]}
data:
  env: AntGoal
  episodes_per_trial: 3
  num_envs: 8
  batches_per_epoch: 150
