# PPO swings Acrobot up.
algorithm: ppo
env: Acrobot-v1
total_steps: 128000
num_workers: 2
num_envs_per_worker: 8
rollout_fragment_length: 100
train_batch_size: 1600
minibatch_size: 200
observation_filter: MeanStdFilter
reward_scale: auto
lr: [[0, 1e-3], [128000, 1e-4]]
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 16000
evaluation_episodes: 20
