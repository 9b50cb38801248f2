# VariBAD's VAE alone, on random walks in GridNavi
total_steps: 1500000
cpu_threads: 1
model:
  class_path: lightmeta.VariBADVAE
  init_args:
    learning_rate: 3.0e-3
    learning_rate_decay_steps: 1500000
    max_grad_norm: 0.5
    normalize_observations: true
    updates_per_step: 0.002
    warmup_steps: 1000
data:
  env: GridNavi
  num_envs: 128
  batches_per_epoch: 10
