# Dreamer as a meta-learner, on the point robot
total_steps: 120000
cpu_threads: 1
model:
  class_path: lightmeta.Dreamer
  init_args:
    discount: 0.85
    learning_rate: 3.0e-3
    actor_learning_rate: 1.0e-3
    learning_rate_decay_steps: 200000
    max_grad_norm: 100
    normalize_observations: true
    warmup_steps: 20000
    updates_per_step: 0.02
    batch_size: 16
    horizon: 6
    imagined_starts: 128
    discrete_entropy_weight: 0.1
    actor_gradient: dynamics
    world_model:
      class_path: lightmeta.nn.WorldModel
      init_args:
        bins: 63
        symlog_limit: 7
        observation_weight: 10
        task_weight: 30
        latent:
          class_path: lightmeta.nn.GaussianLatent
          init_args: {size: 8}
data:
  env: PointRobot
  num_envs: 32
  batches_per_epoch: 10
