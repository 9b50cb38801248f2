# PEARL on Meta-World's ML1 reach, sized for a CPU (metaworld extra)
total_steps: 500000
cpu_threads: 1
model:
  class_path: lightmeta.PEARL
  init_args:
    discount: 0.9
    learning_rate: 1.0e-3
    learning_rate_decay_steps: 550000
    hidden_sizes: [128, 128]
    normalize_observations: true
    reward_scale: 0.1
    warmup_steps: 30000
    updates_per_step: 0.08
    target_rate: 0.02
    temperature: 0.05
    latent_size: 8
    tasks_per_batch: 16
    steps_per_task: 16
    context_size: 32
    kl_weight: 1.0e-4
    reward_prediction_weight: 1.0
data:
  env: MetaWorldML1
  num_envs: 10
  batches_per_epoch: 130
