# Double DQN on CartPole-v1
total_steps: 100000
cpu_threads: 1
model:
  class_path: lightmeta.DQN
  init_args:
    learning_rate: 1.0e-3
    learning_rate_decay_steps: 90000
    normalize_observations: true
    normalize_returns: true
    warmup_steps: 2000
    updates_per_step: 0.2
    target_rate: 0.02
    final_epsilon: 0.1
    epsilon_decay_steps: 20000
    critic:    # the lower of two values keeps a solved task from being forgotten
      class_path: lightmeta.nn.QCritic
      init_args: {members: 2}
data:
  env: CartPole-v1
  num_envs: 8
  batches_per_epoch: 30
