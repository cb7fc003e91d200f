# SAC for discrete actions balances CartPole.
algorithm: sac
env: CartPole-v1
total_steps: 40000
num_envs_per_worker: 4
training_intensity: 32
train_batch_size: 128
hidden_sizes: [64, 64]
observation_filter: MeanStdFilter
n_step: 5
lr: 2e-3
tau: 0.02
initial_alpha: 0.2
target_entropy: 0.1  # with more, the cart drifts off the track
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 2500
evaluation_episodes: 20
