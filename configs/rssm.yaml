# Dreamer on Pendulum-v1
total_steps: 12000
cpu_threads: 1
model:
  class_path: lightmeta.Dreamer
  init_args:
    discount: 0.97
    learning_rate: 3.0e-3
    actor_learning_rate: 1.0e-3
    learning_rate_decay_steps: 15000
    max_grad_norm: 100
    normalize_observations: true
    warmup_steps: 2000
    warmup_stickiness: 0.7    # without it, some seeds' models predict random actions poorly
    updates_per_step: 0.15
    batch_size: 32
    window_steps: 12
    horizon: 10
    imagined_starts: 128
    actor_gradient: dynamics
    world_model:
      class_path: lightmeta.nn.WorldModel
      init_args:
        bins: 63
        symlog_limit: 7
        observation_weight: 10
        latent:
          class_path: lightmeta.nn.GaussianLatent
          init_args: {size: 8}
data:
  env: Pendulum-v1
  num_envs: 2
  batches_per_epoch: 4
