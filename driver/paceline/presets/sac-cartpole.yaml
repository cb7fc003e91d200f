# SAC for discrete actions balances CartPole.
algorithm: sac
env: CartPole-v1
total_steps: 80000
num_envs_per_worker: 8
training_intensity: 16
train_batch_size: 128
hidden_sizes: [64, 64]
observation_filter: MeanStdFilter
gamma: 0.997  # a cart that drifts takes hundreds of steps to leave the track
n_step: 5
replay_capacity: 20000  # with more, and longer windows, a policy that drifts can stay for long
lr: 6e-3
tau: 0.05
initial_alpha: 0.2
target_entropy: 0.2
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 5000
evaluation_episodes: 20
