# SAC with memory, on the point robot
total_steps: 400000
cpu_threads: 1
model:
  class_path: lightmeta.RecurrentSAC
  init_args:
    discount: 0.9
    learning_rate: 3.0e-3
    learning_rate_decay_steps: 450000
    max_grad_norm: 1.0
    normalize_observations: true
    normalize_returns: true
    warmup_steps: 10000
    updates_per_step: 0.015
    batch_size: 960
    learned_steps: 384
    target_rate: 0.03
    temperature: 0.05
    encoder:
      class_path: lightmeta.nn.GRUEncoder
      init_args: {size: 32, state_embedding: 16, action_embedding: 8, reward_embedding: 8}
    critic:
      class_path: lightmeta.nn.QCritic
      init_args: {layer_norm: true}
data:
  env: PointRobot
  num_envs: 32
