# PQN swings Acrobot up.
algorithm: pqn
env: Acrobot-v1
total_steps: 200000
num_envs_per_worker: 16
rollout_fragment_length: 32
minibatch_size: 128
hidden_sizes: [64, 64]
observation_filter: MeanStdFilter
reward_scale: 0.1
lambda_: 0.8
lr: [[0, 1e-3], [200000, 0]]
epsilon: [[0, 1], [50000, 0.05]]
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 20000
evaluation_episodes: 20
