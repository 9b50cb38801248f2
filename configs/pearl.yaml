# PEARL on the point robot
total_steps: 1000000
cpu_threads: 1
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.9
    learning_rate: 3.0e-3
    learning_rate_decay_steps: 1000000
    hidden_sizes: [96, 96]
    max_grad_norm: 1.0
    normalize_observations: true
    normalize_returns: true
    critic:
      class_path: lightmeta.nn.QCritic
      init_args: {members: 1, layer_norm: true, dueling: true}
    warmup_steps: 100000
    warmup_stickiness: 0.9
    exploration:
      class_path: lightmeta.agents.EpsilonZGreedy
      init_args: {epsilon: 0.05}
    sampling:
      class_path: lightmeta.replay.PrioritizedSampling
      init_args: {recency: 1.0, luck_weight: 1.0, luck_decay_steps: 800000}
    updates_per_step: 0.018
    target_rate: 0.05
    temperature: 0.02
    final_temperature: 0.002
    entropy_decay_steps: 800000
    tune_temperature: false
    redraw_steps: auto
    learns_without_context: true
    latent_size: 16
    tasks_per_batch: 32
    steps_per_task: 12
    context_size: 40
    kl_weight: 3.0e-5
    reward_prediction_weight: 10.0
data:
  env: PointRobot
  num_envs: 128
  steps_per_batch: 12000
  batches_per_epoch: 50
