# QR-DQN balances CartPole.
algorithm: dqn
num_quantiles: 10
env: CartPole-v1
total_steps: 30000
num_envs_per_worker: 4
training_intensity: 32
train_batch_size: 128
hidden_sizes: [128, 128]
observation_filter: MeanStdFilter
gamma: 0.997  # a cart that drifts takes hundreds of steps to leave the track
n_step: 10
lr: 2e-3
epsilon: [[0, 1], [10000, 0.05]]
target_network_update_freq: 250
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 3000
evaluation_episodes: 20
