# BOReL on the logs in --data.path
total_steps: 5000000
cpu_threads: 1
model:
  class_path: lightmeta.BOReL
  init_args:
    vae_steps: 2000000
    vae_learning_rate: 3.0e-3
    vae_batch_size: 32
    vae_updates_per_step: 0.004
    vae:
      class_path: lightmeta.nn.BeliefVAE
      init_args: {latent_size: 32, kl_weight: 0.005}
    belief_reward_samples: 1
    discount: auto
    learning_rate: 1.0e-3
    learning_rate_decay_steps: 5000000
    hidden_sizes: [128, 128]
    normalize_observations: true
    replay_capacity: 100000
    encoded_trials: 128
    updates_per_step: 0.005
    target_rate: 0.02
    temperature: 0.01
    tune_temperature: false
data:
  class_path: lightmeta.OfflineDataModule
  init_args:
    mixing: auto
    mixed_share: 1.0    # an episode of the task's own agent would give the task away
    num_envs: 128
    batches_per_epoch: 50
