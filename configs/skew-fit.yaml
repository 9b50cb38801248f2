# Skew-Fit explores the U-shaped wall from images, starting inside the cup
total_steps: 300000
cpu_threads: 1
model:
  class_path: lightmeta.SkewFit
  init_args:
    vae:
      class_path: lightmeta.nn.FrameVAE
      init_args: {latent_size: 4, variance: 0.3, kl_weight: 0.02}
    skew: -1.0
    wander_steps: 12
    max_distance: 1.0
    hidden_sizes: [128, 128]
    target_entropy: -0.5
    discount: 0.96
    learning_rate: 2.0e-3
    vae_learning_rate: 2.0e-3
    normalize_observations: true
    warmup_steps: 9600
    updates_per_step: 0.08
    vae_updates_per_step: 0.04
    replay_capacity: 50000
    target_rate: 0.02
    temperature: 0.05
data:
  env: UWall
  env_kwargs: {image_size: 16, start: origin, hard_test: false}
  num_envs: 64
  batches_per_epoch: 50
trainer:
  callbacks: [{class_path: lightmeta.callbacks.StateCoverage}]
