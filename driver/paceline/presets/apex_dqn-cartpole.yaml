# Ape-X DQN balances CartPole, with sixteen envs that each explore differently.
algorithm: apex_dqn
env: CartPole-v1
total_steps: 150000
num_workers: 2
num_envs_per_worker: 8
training_intensity: 4
train_batch_size: 128
num_steps_sampled_before_learning_starts: 2000
hidden_sizes: [128, 128]
observation_filter: MeanStdFilter
gamma: 0.997  # a cart that drifts takes hundreds of steps to leave the track
n_step: 20
lr: 2e-3
target_network_update_freq: 1000
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 10000
evaluation_episodes: 20
