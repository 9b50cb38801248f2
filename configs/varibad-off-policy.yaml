# Off-policy VariBAD (SAC) on the semi-circle
total_steps: 2400000
cpu_threads: 1
model:
  class_path: lightmeta.OffPolicyVariBAD
  init_args:
    discount: 0.97
    learning_rate: 1.0e-3
    vae_learning_rate: 3.0e-3
    learning_rate_decay_steps: 4000000
    hidden_sizes: [128, 128]
    normalize_observations: true
    warmup_steps: 300000
    updates_per_step: 0.025
    target_rate: 0.01
    temperature: 0.03
    target_entropy: -0.3    # SAC's usual target would end the search too early
    vae_batch_size: 64
    vae_updates_per_step: 0.002
    vae:
      class_path: lightmeta.nn.BeliefVAE
      init_args:
        kl_weight: 0.1
        belief_samples: 8
        encoder:
          class_path: lightmeta.nn.GRUEncoder
          init_args: {size: 48, action_embedding: 8}
data:
  env: SemiCircle
  num_envs: 64
  batches_per_epoch: 100
