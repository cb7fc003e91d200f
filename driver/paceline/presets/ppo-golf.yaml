# PPO learns Golf, whose actions are a club and a power, to its best return of -3.
algorithm: ppo
env: paceline.envs:Golf
total_steps: 40000
num_workers: 2
num_envs_per_worker: 8
rollout_fragment_length: 50
train_batch_size: 800
minibatch_size: 200
hidden_sizes: [64, 64]
observation_filter: MeanStdFilter
gamma: 0.9
lr: [[0, 3e-3], [40000, 3e-4]]
kl_target: 0.02
evaluation_interval_steps: 8000
evaluation_episodes: 100
