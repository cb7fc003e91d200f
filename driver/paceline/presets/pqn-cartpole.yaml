# PQN balances CartPole.
algorithm: pqn
env: CartPole-v1
total_steps: 300000
num_envs_per_worker: 32
rollout_fragment_length: 64
train_batch_size: 1800
minibatch_size: 256
hidden_sizes: [64, 64]
observation_filter: MeanStdFilter
reward_scale: 0.1
lambda_: 0.95
lr: [[0, 1e-3], [300000, 0]]
epsilon: [[0, 1], [60000, 0.2]]
compile: false  # a build takes longer than all these updates
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 25000
evaluation_episodes: 20
