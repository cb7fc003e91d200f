# SAC swings Pendulum up in under a minute on two cores.
algorithm: sac
env: Pendulum-v1
total_steps: 10000
training_intensity: 256
train_batch_size: 256
num_steps_sampled_before_learning_starts: 500
hidden_sizes: [64, 64]
lr: 3e-3
gamma: 0.98
tau: 0.02
metrics_num_episodes_for_smoothing: 10
evaluation_interval_steps: 1000
