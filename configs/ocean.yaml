# PEARL with OCEAN's latent for each step, on a goal that moves within an episode
total_steps: 600000
cpu_threads: 1
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.9
    learning_rate: 3.0e-3
    learning_rate_decay_steps: 600000
    max_grad_norm: 1.0
    normalize_observations: true
    normalize_returns: true
    critic:
      class_path: lightmeta.nn.QCritic
      init_args: {members: 1, layer_norm: true}
    warmup_steps: 30000
    warmup_stickiness: 0.9
    exploration:
      class_path: lightmeta.agents.EpsilonZGreedy
      init_args: {epsilon: 0.05}
    sampling:
      class_path: lightmeta.replay.PrioritizedSampling
      init_args: {recency: 1.0}
    updates_per_step: 0.04
    target_rate: 0.05
    temperature: 0.02
    final_temperature: 0.002
    entropy_decay_steps: 500000
    tune_temperature: false
    tasks_per_batch: 32
    steps_per_task: 12
    context_size: 32
    kl_weight: 3.0e-5
    step_latent:
      class_path: lightmeta.nn.StepLatent
      init_args:
        encoder:
          class_path: lightmeta.nn.RecurrentEncoder
          init_args: {reward_change: true}
        reward_prediction_weight: 3.0
data:
  env: GoalSequence
  num_envs: 128
  steps_per_batch: 12000
  batches_per_epoch: 50
