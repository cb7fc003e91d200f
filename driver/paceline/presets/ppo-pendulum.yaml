# PPO swings Pendulum up.
algorithm: ppo
env: Pendulum-v1
total_steps: 160000
num_workers: 2
num_envs_per_worker: 8
rollout_fragment_length: 100
train_batch_size: 1600
minibatch_size: 200
observation_filter: MeanStdFilter
reward_scale: auto
gamma: 0.95
lr: [[0, 2e-3], [160000, 2e-4]]
kl_target: 0.02
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 16000
evaluation_episodes: 40  # ten can miss the starts from which an early policy fails
