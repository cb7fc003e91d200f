# APPO crosses the slippery FrozenLake, where only the goal pays.
algorithm: appo
env: FrozenLake-v1
total_steps: 320000
num_envs_per_worker: 32
rollout_fragment_length: 20
train_batch_size: 640
lambda: 0.5
lr: [[0, 1.5e-3], [320000, 3e-4]]
entropy_coeff: [[0, 0.02], [320000, 0.002]]  # with less, it can settle on a worse path
evaluation_interval_steps: 40000
evaluation_episodes: 300
