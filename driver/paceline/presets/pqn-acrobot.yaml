# PQN swings Acrobot up.
algorithm: pqn
env: Acrobot-v1
total_steps: 200000
num_envs_per_worker: 16
hidden_sizes: [64, 64]
observation_filter: MeanStdFilter
reward_scale: 0.1
lr: [[0, 4e-3], [200000, 0]]
epsilon: [[0, 1], [100000, 0.02]]
compile: false  # a build takes longer than all these updates
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 20000
evaluation_episodes: 20
