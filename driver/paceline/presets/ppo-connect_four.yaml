# PPO learns Connect Four by self-play. Needs the pettingzoo extra.
algorithm: ppo
# The same game as `env`, without wrappers that check each move and take half of its time.
env: pettingzoo.classic.connect_four_v3:raw_env
self_play: true
# Each snapshot in play costs a forward pass of its own.
self_play_pool_size: 4
self_play_latest_ratio: 0.7
total_steps: 600000
num_envs_per_worker: 64
rollout_fragment_length: 16
minibatch_size: 512
training_intensity: 3
# The board would count as an image, and convolutions are slow on a CPU.
encoder: flat
hidden_sizes: [256, 128]
gamma: 0.9
lambda_: 0.6
lr: [[0, 2e-3], [600000, 3e-4]]
# So high that games keep reaching the positions that only a poor opponent leads to.
entropy_coeff: 0.2
kl_coeff: 0
evaluation_interval_steps: 100000
evaluation_episodes: 500
