# VariBAD on cheetah-vel, at the settings of the authors' code
total_steps: 100000000
model:
  class_path: lightmeta.VariBAD
  init_args:
    discount: 0.97
    gae_lambda: 0.9
    learning_rate: 7.0e-4
    max_grad_norm: 0.5
    normalize_observations: true
    normalize_returns: true
    hidden_sizes: [128, 128]
    epochs: 2
    batch_size: 800
    clip_range: 0.1
    continuous_entropy_weight: 0.01
    warmup_steps: 5000
    replay_capacity: 4000000
    vae_learning_rate: 1.0e-3
    vae_batch_size: 10
    vae_updates: 1
    vae:
      class_path: lightmeta.nn.BeliefVAE
      init_args:
        kl_weight: 1    # their 0.1, on a KL that is summed over the 10 trials
        belief_samples: 50
        encoder:
          class_path: lightmeta.nn.GRUEncoder
          init_args: {size: 128, state_embedding: 32, action_embedding: 16, reward_embedding: 16, gradient_steps: 50}
        decoders:
          - class_path: lightmeta.nn.GaussianRewardDecoder
            init_args: {hidden_sizes: [64, 32], reads: transition, step_samples: 50, weight: 0.125}    # they sum 50 of 400 steps
data:
  env: CheetahVel
  train_tasks: null
  num_envs: 16
  batches_per_epoch: 100
