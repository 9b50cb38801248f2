# SAC from images, on the point robot with its goal drawn
total_steps: 150000
cpu_threads: 1
model:
  class_path: lightmeta.SAC
  init_args:
    discount: 0.8
    learning_rate: 1.5e-3
    learning_rate_decay_steps: 150000
    normalize_observations: true
    warmup_steps: 4000
    updates_per_step: 0.07
    replay_capacity: 30000
    target_rate: 0.02
    temperature: 0.05
    batch_size: 64
    image_encoder:
      class_path: lightmeta.nn.ConvEncoder
      init_args: {channels: [8, 16, 16]}
data:
  env: PixelReach
  num_envs: 32
  batches_per_epoch: 30
