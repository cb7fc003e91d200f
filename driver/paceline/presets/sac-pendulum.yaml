# SAC swings Pendulum up in about two minutes on two cores.
algorithm: sac
env: Pendulum-v1
total_steps: 10000
training_intensity: 256
train_batch_size: 256
num_steps_sampled_before_learning_starts: 500
hidden_sizes: [128, 128]
lr: 1e-3
metrics_num_episodes_for_smoothing: 10
evaluation_interval_steps: 1000
