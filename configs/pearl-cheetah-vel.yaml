# PEARL on cheetah-vel, sized for a CPU (mujoco extra)
total_steps: 400000
cpu_threads: 1
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.97
    learning_rate: 1.5e-3
    learning_rate_decay_steps: 450000
    hidden_sizes: [128, 128]
    max_grad_norm: 1.0
    normalize_observations: true
    critic:
      class_path: lightmeta.nn.QCritic
      init_args: {layer_norm: true}
    sampling:
      class_path: lightmeta.replay.PrioritizedSampling
      init_args: {recency: 2.0}
    warmup_steps: 16000
    warmup_stickiness: 0.5
    updates_per_step: 0.2
    target_rate: 0.1
    temperature: 0.1
    target_entropy: -3.0
    tasks_per_batch: 16
    steps_per_task: 16
    context_size: 16
    kl_weight: 0.001
    reward_prediction_weight: 1.0
data:
  env: CheetahVel
  num_envs: 8
  batches_per_epoch: 120
