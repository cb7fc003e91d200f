# IMPALA balances CartPole.
algorithm: impala
env: CartPole-v1
total_steps: 600000
num_envs_per_worker: 32
rollout_fragment_length: 20
train_batch_size: 600
observation_filter: MeanStdFilter
reward_scale: auto
gamma: 0.995
entropy_coeff: 0.03  # with less, some seeds settle early for drifting off the track
lr: [[0, 2e-3], [600000, 2e-4]]
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 40000
evaluation_episodes: 20
