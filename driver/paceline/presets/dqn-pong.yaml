# Long: DQN learns Pong from pixels in minutes on a CPU. Needs the atari extra.
algorithm: dqn
env: PongNoFrameskip-v4
env_config: {screen_size: 44}
total_steps: 250000
num_envs_per_worker: 8
training_intensity: 10
train_batch_size: 64
num_steps_sampled_before_learning_starts: 5000
replay_capacity: 100000
prioritized_replay: true
prioritized_replay_beta: [[0, 0.4], [250000, 0.775]]
encoder: small
hidden_sizes: []
n_step: 8
double_q: false  # which saves a pass through the network in each update
lr: 5e-4
grad_clip: 10
epsilon: [[0, 1], [30000, 0.01]]
target_network_update_freq: 1000
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 25000
evaluation_episodes: 4
