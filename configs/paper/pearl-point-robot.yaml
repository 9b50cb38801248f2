# PEARL on the point robot, at the settings of the authors' code; it needs a GPU to be quick
total_steps: 1000000
model:
  class_path: lightmeta.PEARL
  init_args:
    learning_rate: 3.0e-4
    hidden_sizes: [300, 300, 300]
    warmup_steps: 16000
    updates_per_step: 0.5
    reward_scale: 100
    tune_temperature: false
    tasks_per_batch: 16
    steps_per_task: 256
    context: transitions
    context_size: 64
    context_trials: 3
    next_observation_in_context: false
    kl_weight: 1.6    # their 0.1, on a KL that is summed over the 16 tasks
    encoder:
      class_path: lightmeta.nn.ProductEncoder
      init_args: {hidden_sizes: [200, 200, 200]}
data:
  env: PointRobot
  train_tasks: 80
  num_envs: 32
  batches_per_epoch: 150
