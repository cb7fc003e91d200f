# Long: PPO makes HalfCheetah run. Needs the mujoco extra.
algorithm: ppo
env: HalfCheetah-v5
total_steps: 1000000
num_workers: 2
num_envs_per_worker: 4
rollout_fragment_length: 256
train_batch_size: 2048
minibatch_size: 256
hidden_sizes: [256, 256]
observation_filter: MeanStdFilter
reward_scale: auto
gamma: 0.98
lambda_: 0.92
log_std_init: -1.5
lr: [[0, 3e-4], [1000000, 1e-5]]
kl_coeff: 0
metrics_num_episodes_for_smoothing: 16
evaluation_interval_steps: 50000
evaluation_episodes: 5
