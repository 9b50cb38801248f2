# Skew-Fit explores the U-shaped wall from images, starting inside the cup
total_steps: 700000
cpu_threads: 1
model:
  class_path: lightmeta.SkewFit
  init_args:
    vae:
      class_path: lightmeta.nn.FrameVAE
      init_args: {latent_size: 4, variance: 0.3, kl_weight: 0.02}
    skew: -1.0
    neighbour_radius: 0.6
    estimator: elbo
    wander_steps: 12
    max_distance: 0.7
    octaves: 2
    skewed_share: 0.5
    future_share: 0.35
    goal_draws: 5
    imitation_weight: 1.7
    weighted_frames: 2048
    encoded_episodes: 512
    hidden_sizes: [128, 128]
    critic:
      class_path: lightmeta.nn.QCritic
      init_args: {layer_norm: true}
    target_entropy: -1.0
    discount: 0.96
    learning_rate: 2.0e-3
    vae_learning_rate: 2.0e-3
    learning_rate_decay_steps: 700000
    normalize_observations: true
    warmup_steps: 30000
    warmup_stickiness: 0.9
    updates_per_step: 0.08
    vae_updates_per_step: 0.02
    replay_capacity: 300000
    target_rate: 0.1
    temperature: 0.03
data:
  env: UWall
  env_kwargs: {image_size: 16, start: origin, hard_test: false}
  num_envs: 64
  batches_per_epoch: 150
trainer:
  callbacks: [{class_path: lightmeta.callbacks.StateCoverage}]
