# SAC with memory, on the point robot
total_steps: 600000
cpu_threads: 1
model:
  class_path: lightmeta.RecurrentSAC
  init_args:
    discount: 0.92
    learning_rate: 4.0e-3
    learning_rate_decay_steps: 650000
    max_grad_norm: 1.0
    normalize_observations: true
    normalize_returns: true
    warmup_steps: 60000
    warmup_stickiness: 0.9
    updates_per_step: 0.012
    batch_size: 960
    learned_steps: 640
    target_rate: 0.1
    temperature: 0.02
    tune_temperature: false
    encoder:
      class_path: lightmeta.nn.GRUEncoder
      init_args: {size: 32, action_embedding: 8, reward_embedding: 8, joint_embedding: 32}
    critic:
      class_path: lightmeta.nn.QCritic
      init_args: {layer_norm: true}
data:
  env: PointRobot
  num_envs: 32
  batches_per_epoch: 50
