# Long, and never trained: PPO plays Pong from pixels. Needs the atari extra.
algorithm: ppo
env: PongNoFrameskip-v4
total_steps: 10000000
num_workers: 2
num_envs_per_worker: 4
rollout_fragment_length: 128
train_batch_size: 1024
minibatch_size: 256
training_intensity: 4
frame_stack: 4
clip_rewards: 1
hidden_sizes: []
lr: [[0, 2.5e-4], [10000000, 1e-6]]
clip_param: 0.1
kl_coeff: 0
entropy_coeff: 0.01
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 250000
evaluation_episodes: 4
