# SAC with memory swings Pendulum up without seeing its velocity.
algorithm: sac
env: Pendulum-v1
env_wrappers: [{paceline.envs:SelectObservation: {indices: [0, 1]}}]
total_steps: 60000
num_envs_per_worker: 4
training_intensity: 64
train_batch_size: 256
recurrent: lstm
recurrent_size: 32
max_seq_len: 8
burn_in: 4
hidden_sizes: [64, 64]
lr: [[0, 3e-3], [30000, 3e-3], [60000, 3e-4]]
gamma: 0.98
tau: 0.02
metrics_num_episodes_for_smoothing: 10
evaluation_interval_steps: 6000
evaluation_episodes: 20
