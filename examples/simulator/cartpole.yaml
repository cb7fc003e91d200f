# PPO balances the pole of cartpole.js, with any number of those connected.
algorithm: ppo
env: external
stop_return: 450
total_steps: 300000
num_envs_per_worker: 4
rollout_fragment_length: 125
train_batch_size: 1000
minibatch_size: 250
observation_filter: MeanStdFilter
reward_scale: auto
lr: [[0, 1e-3], [100000, 2e-4]]
metrics_num_episodes_for_smoothing: 20
