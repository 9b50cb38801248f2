# The recommended start for any env and any budget
# Up to 1,000,000 steps, predictive-sac.yaml takes this file's place. Beyond, it is PPO with a recurrent memory.
total_steps: 8000000
cpu_threads: 1
model:
  class_path: lightmeta.RL2
  init_args:
    discount: 0.97
    gae_lambda: 0.8
    activation: relu
    learning_rate: 2.0e-3
    learning_rate_decay_steps: 8000000
    max_grad_norm: 0.5
    normalize_observations: true
    normalize_returns: true
    epochs: 2
    batch_size: 1920
    discrete_entropy_weight: 0.1
    continuous_entropy_weight: 0.02
    entropy_decay_steps: 5000000
data:
  env: PointRobot
  num_envs: 128
  batches_per_epoch: 25
