# IMPALA crosses the slippery FrozenLake, where only the goal pays.
algorithm: impala
env: FrozenLake-v1
total_steps: 320000
num_envs_per_worker: 32
rollout_fragment_length: 20
train_batch_size: 640
lambda: 0.7
lr: [[0, 3e-3], [320000, 3e-4]]
entropy_coeff: [[0, 0.01], [320000, 0]]
evaluation_interval_steps: 40000
evaluation_episodes: 300
