# R2D2, which is Ape-X DQN with memory, balances CartPole without seeing its velocities.
algorithm: apex_dqn
env: CartPole-v1
env_wrappers: [{paceline.envs:SelectObservation: {indices: [0, 2]}}]
total_steps: 160000
num_workers: 2
num_envs_per_worker: 8
training_intensity: 8
train_batch_size: 256
num_steps_sampled_before_learning_starts: 2000
recurrent: lstm
recurrent_size: 32
max_seq_len: 8
burn_in: 4
hidden_sizes: [64]
observation_filter: MeanStdFilter
gamma: 0.99
n_step: 5
lr: 3e-3
target_network_update_freq: 1000
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 20000
evaluation_episodes: 10
