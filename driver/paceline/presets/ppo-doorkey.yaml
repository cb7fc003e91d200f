# PPO finds the key and opens the door in MiniGrid. Needs the minigrid extra.
algorithm: ppo
env: MiniGrid-DoorKey-5x5-v0
env_wrappers: [minigrid.wrappers:ImgObsWrapper]
total_steps: 102400
num_workers: 2
num_envs_per_worker: 4
rollout_fragment_length: 128
train_batch_size: 1024
minibatch_size: 128
# The view holds small codes and not pixels, so it is read as plain numbers.
encoder: flat
observation_filter: MeanStdFilter
entropy_coeff: 0.01
lr: [[0, 1e-3], [102400, 1e-4]]
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 10240
evaluation_episodes: 20
