# DQN with prioritized replay swings Acrobot up.
algorithm: dqn
env: Acrobot-v1
total_steps: 60000
num_envs_per_worker: 4
training_intensity: 16
train_batch_size: 64
hidden_sizes: [128, 128]
n_step: 5
prioritized_replay: true
lr: [[30000, 1e-3], [60000, 1e-4]]
epsilon: [[0, 1], [10000, 0.1]]
target_network_update_freq: 500
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 5000
evaluation_episodes: 20
