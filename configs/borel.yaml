# BOReL on the logs in --data.path
total_steps: 4500000
cpu_threads: 1
model:
  class_path: lightmeta.BOReL
  init_args:
    vae_steps: 2000000
    vae_learning_rate: 5.0e-3
    vae_batch_size: 32
    vae_updates_per_step: 0.005
    vae:
      class_path: lightmeta.nn.BeliefVAE
      init_args:
        latent_size: 32
        kl_weight: 5.0e-4
        belief_samples: 12
        encoder:
          class_path: lightmeta.nn.GRUEncoder
          init_args: {state_embedding: 64, action_embedding: 0, joint_embedding: 64}
    belief_reward_samples: 1
    discount: 0.93
    learning_rate: 2.0e-3
    policy_learning_rate: 5.0e-4
    averaged_share: 0.1    # one search serves all goals, so a small change in it can lose many
    learning_rate_decay_steps: 4500000
    decays_by_stage: true
    max_grad_norm: 1.0
    hidden_sizes: [128, 128]
    critic:
      class_path: lightmeta.nn.QCritic
      init_args: {members: 1, layer_norm: true, dueling: true}
    critic_penalty:    # for discrete actions
      class_path: lightmeta.nn.AdvantageLearning
      init_args: {weight: 0.5}
    exploration:
      class_path: lightmeta.agents.EpsilonZGreedy
      init_args: {epsilon: 0.02}
    normalize_observations: true
    replay_capacity: 100000
    encoded_trials: 256
    batch_size: 256
    updates_per_step: 0.008
    target_rate: 0.05
    temperature: 0.01
    tune_temperature: false
data:
  class_path: lightmeta.OfflineDataModule
  init_args:
    mixing: auto
    mixed_share: 1.0    # an episode of the task's own agent would give the task away
    stitching: true    # no log shows a search
    num_envs: 128
    batches_per_epoch: 30
