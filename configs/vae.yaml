# A context-conditioned VAE of images, whose floor changes between episodes
total_steps: 150000
cpu_threads: 1
model:
  class_path: lightmeta.VAE
  init_args:
    vae:
      class_path: lightmeta.nn.ContextVAE
      init_args: {latent_size: 2, variance: 0.01}
    learning_rate: 2.0e-3
    learning_rate_decay_steps: 150000
    warmup_stickiness: 0.6
    replay_capacity: 30000
    warmup_steps: 1000
    updates_per_step: 0.1
data:
  env: GoalPoint
  env_kwargs: {image_size: 16, varied_floor: true, start: origin}
  num_envs: 64
  batches_per_epoch: 50
