# VariBAD on sparse-point-robot, at the settings of the authors' code
total_steps: 50000000
model:
  class_path: lightmeta.VariBAD
  init_args:
    discount: 0.99
    gae_lambda: 0.9
    learning_rate: 7.0e-4
    max_grad_norm: 0.5
    normalize_observations: true
    normalize_returns: true
    hidden_sizes: [128, 128, 128]
    epochs: 2
    batch_size: 413
    clip_range: 0.1
    continuous_entropy_weight: 0.001
    warmup_steps: 5000
    replay_capacity: 3000000
    vae_learning_rate: 1.0e-3
    vae_batch_size: 15
    vae_updates: 3
    vae:
      class_path: lightmeta.nn.BeliefVAE
      init_args:
        kl_weight: 15    # their 1, on a KL that is summed over the 15 trials
        belief_samples: null
        encoder:
          class_path: lightmeta.nn.GRUEncoder
          init_args: {size: 128, state_embedding: 32, action_embedding: 16, reward_embedding: 16}
        decoders:
          - class_path: lightmeta.nn.GaussianRewardDecoder
            init_args: {hidden_sizes: [64, 32], reads: next_state, step_samples: null}
data:
  env: SparsePointRobot
  episode_steps: 100
  num_envs: 11
  batches_per_epoch: 100
