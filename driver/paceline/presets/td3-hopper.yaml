# Long: TD3 makes Hopper hop. Needs the mujoco extra.
algorithm: td3
env: Hopper-v5
total_steps: 300000
num_envs_per_worker: 2
training_intensity: 128
train_batch_size: 128
num_steps_sampled_before_learning_starts: 10000
hidden_sizes: [128, 128]
layer_norm: true
observation_filter: MeanStdFilter
n_step: 3
lr: 2e-4  # at 1e-3 the actions stuck at their bounds
critic_lr: 1e-3
exploration_noise: [[0, 0.3], [200000, 0.1]]
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 10000
evaluation_episodes: 5
