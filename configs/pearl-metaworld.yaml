# PEARL on Meta-World's ML1 reach, sized for a CPU (metaworld extra)
total_steps: 400000
cpu_threads: 1
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.9
    learning_rate: 2.0e-3
    learning_rate_decay_steps: 400000
    hidden_sizes: [96, 96]
    max_grad_norm: 1.0
    normalize_observations: true
    normalize_returns: true
    critic:
      class_path: lightmeta.nn.QCritic
      init_args: {members: 1, layer_norm: true}
    warmup_steps: 50000
    warmup_stickiness: 0.9
    exploration:
      class_path: lightmeta.agents.EpsilonZGreedy
      init_args: {epsilon: 0.03}
    updates_per_step: 0.04
    target_rate: 0.05
    temperature: 0.02
    final_temperature: 0.002
    entropy_decay_steps: 320000
    tune_temperature: false
    encoder: lightmeta.nn.MaxMemory    # the arm rests for most of a test, and a product would count it all
    redraw_steps: 4    # a straight reach cannot tell a goal on its left from one on its right
    learns_without_context: true
    latent_size: 8
    tasks_per_batch: 24
    steps_per_task: 16
    kl_weight: 1.0e-4
    reward_prediction_weight: 10.0
data:
  env: MetaWorldML1
  env_kwargs: {training_steps: 80}    # enough for reach
  episodes_per_trial: 3
  num_envs: 10
  batches_per_epoch: 130
