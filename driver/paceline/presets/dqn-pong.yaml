# Long: DQN learns Pong from pixels on a CPU. Needs the atari extra.
algorithm: dqn
env: PongNoFrameskip-v4
env_config: {screen_size: 44}
encoder: small
hidden_sizes: []
total_steps: 400000
num_envs_per_worker: 8
training_intensity: 10
train_batch_size: 64
num_steps_sampled_before_learning_starts: 5000
replay_capacity: 100000
prioritized_replay: true
n_step: 8
double_q: false
lr: 5e-4
grad_clip: 10
epsilon: [[0, 1], [30000, 0.01]]
target_network_update_freq: 1000
metrics_num_episodes_for_smoothing: 20
