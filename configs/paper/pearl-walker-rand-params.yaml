# PEARL on walker-rand-params, at the settings of the authors' code; it needs a GPU to be quick
total_steps: 2580000
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.99
    learning_rate: 3.0e-4
    hidden_sizes: [300, 300, 300]
    replay_capacity: 2580000
    warmup_steps: 80000
    updates_per_step: 0.8
    reward_scale: 5
    tune_temperature: false
    tasks_per_batch: 10
    steps_per_task: 256
    context: transitions
    context_size: 100
    context_trials: 1
    next_observation_in_context: true
    kl_weight: 1    # their 0.1, on a KL that is summed over the 10 tasks
    encoder:
      class_path: lightmeta.nn.ProductEncoder
      init_args: {hidden_sizes: [200, 200, 200]}
data:
  env: WalkerRandParams
  env_kwargs: {frame_skip: 8}    # the original's step of 0.016 s
  episodes_per_trial: 3
  num_envs: 8
  batches_per_epoch: 150
