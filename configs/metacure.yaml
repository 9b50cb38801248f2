# MetaCURE on the sparse point robot
total_steps: 1000000
cpu_threads: 1
model:
  class_path: lightmeta.MetaCURE
  init_args:
    discount: 0.95
    learning_rate: 2.0e-3
    learning_rate_decay_steps: 1000000
    normalize_observations: true
    normalize_returns: true
    critic:
      class_path: lightmeta.nn.QCritic
      init_args: {members: 1, layer_norm: true}
    warmup_steps: 200000
    warmup_stickiness: 0.9
    exploration:
      class_path: lightmeta.agents.EpsilonZGreedy
      init_args: {epsilon: 0.05}
    sampling:
      class_path: lightmeta.replay.PrioritizedSampling
      init_args: {recency: 1.0, luck_weight: 1.0, luck_decay_steps: 800000}
    entropy_decay_steps: 800000
    updates_per_step: 0.02
    target_rate: 0.05
    temperature: 0.03
    final_temperature: 0.003
    tune_temperature: false
    latent_size: 8
    tasks_per_batch: 32
    steps_per_task: 8
    explorer_steps: 8
    intrinsic_weight: 0.2
    kl_weight: 3.0e-5
    reward_prediction_weight: 10.0
data:
  env: SparsePointRobot
  num_envs: 64
  batches_per_epoch: 50
