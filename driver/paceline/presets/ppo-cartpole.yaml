# PPO balances CartPole.
algorithm: ppo
env: CartPole-v1
total_steps: 80000
num_envs_per_worker: 8
rollout_fragment_length: 64
train_batch_size: 1000
minibatch_size: 250
observation_filter: MeanStdFilter
reward_scale: auto
lr: [[0, 1e-3], [80000, 1e-4]]
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 8000
evaluation_episodes: 20
