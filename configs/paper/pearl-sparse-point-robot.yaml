# PEARL on sparse-point-robot, at the settings of the authors' code; it needs a GPU to be quick
total_steps: 5016000
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.9
    learning_rate: 3.0e-4
    hidden_sizes: [300, 300, 300]
    replay_capacity: 5016000
    warmup_steps: 16000
    updates_per_step: 0.1
    reward_scale: 100
    tune_temperature: false
    tasks_per_batch: 16
    steps_per_task: 256
    context: transitions
    context_size: 1024
    context_trials: 3
    next_observation_in_context: false
    critic_reward: dense
    kl_weight: 16    # their 1, on a KL that is summed over the 16 tasks
    encoder:
      class_path: lightmeta.nn.ProductEncoder
      init_args: {hidden_sizes: [200, 200, 200]}
data:
  env: SparsePointRobot
  train_tasks: 80
  episodes_per_trial: 20
  num_envs: 25
  batches_per_epoch: 150
