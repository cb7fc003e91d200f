# DQN learns tic-tac-toe by self-play. Needs the pettingzoo extra.
algorithm: dqn
# The same game as `env`, without wrappers that check each move and take most of its time.
env: pettingzoo.classic.tictactoe_v3:raw_env
self_play: true
total_steps: 300000
num_envs_per_worker: 32
rollout_fragment_length: 8
train_batch_size: 256
training_intensity: 8
replay_capacity: 100000
hidden_sizes: [128, 128]
lr: [[0, 2e-3], [300000, 2e-4]]
# It stays high, so that games keep reaching the positions that only a poor opponent leads to.
epsilon: [[0, 1], [20000, 0.4]]
target_network_update_freq: 2000
evaluation_interval_steps: 75000
evaluation_episodes: 1000
