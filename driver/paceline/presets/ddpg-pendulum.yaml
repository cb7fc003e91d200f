# DDPG swings Pendulum up.
algorithm: ddpg
env: Pendulum-v1
total_steps: 10000
training_intensity: 128
train_batch_size: 128
hidden_sizes: [128, 128]
gamma: 0.98
n_step: 3
lr: 1e-3
tau: 0.01
exploration_noise: 0.2
metrics_num_episodes_for_smoothing: 10
evaluation_interval_steps: 1000
