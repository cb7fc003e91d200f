# Ape-X DDPG swings Pendulum up, with eight envs that each explore differently.
algorithm: apex_ddpg
env: Pendulum-v1
total_steps: 50000
num_workers: 2
num_envs_per_worker: 4
training_intensity: 16
train_batch_size: 128
num_steps_sampled_before_learning_starts: 2000
hidden_sizes: [128, 128]
gamma: 0.98
lr: 1e-3
tau: 0.01
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 5000
