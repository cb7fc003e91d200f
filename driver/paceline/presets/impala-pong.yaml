# Long, and never trained: IMPALA plays Pong from pixels. Needs the atari extra.
algorithm: impala
env: PongNoFrameskip-v4
total_steps: 10000000
num_workers: 2
num_envs_per_worker: 8
rollout_fragment_length: 20
train_batch_size: 320
frame_stack: 4
clip_rewards: 1
hidden_sizes: []
lr: [[0, 6e-4], [10000000, 1e-6]]
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 250000
evaluation_episodes: 4
