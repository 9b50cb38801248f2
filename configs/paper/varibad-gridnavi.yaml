# VariBAD on GridNavi, at the settings of the authors' code
total_steps: 20000000
cpu_threads: 1
model:
  class_path: lightmeta.VariBAD
  init_args:
    discount: 0.95
    gae_lambda: 0.95
    learning_rate: 7.0e-4
    max_grad_norm: 0.5
    normalize_observations: true
    normalize_returns: true
    hidden_sizes: [32]
    epochs: 2
    batch_size: 240
    clip_range: 0.05
    discrete_entropy_weight: 0.01
    warmup_steps: 5000
    replay_capacity: 6000000
    vae_learning_rate: 1.0e-3
    vae_batch_size: 25
    vae_updates: 3
    vae:
      class_path: lightmeta.nn.BeliefVAE
      init_args:
        kl_weight: 0.25    # their 0.01, on a KL that is summed over the 25 trials
        belief_samples: null
        encoder:
          class_path: lightmeta.nn.GRUEncoder
          init_args: {size: 64, state_embedding: 8, action_embedding: 0, reward_embedding: 8}
        decoders:
          - class_path: lightmeta.nn.CellRewardDecoder
            init_args: {hidden_sizes: [32, 32]}
data:
  env: GridNavi
  num_envs: 16
  batches_per_epoch: 100
