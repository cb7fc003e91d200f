# PPO learns tic-tac-toe by self-play. Needs the pettingzoo extra.
algorithm: ppo
# The same game as `env`, without wrappers that check each move and take most of its time.
env: pettingzoo.classic.tictactoe_v3:raw_env
self_play: true
total_steps: 300000
num_envs_per_worker: 64
rollout_fragment_length: 16
minibatch_size: 512
training_intensity: 4
hidden_sizes: [128, 128]
lambda_: 0.8
lr: [[0, 3e-3], [300000, 3e-4]]
# So high that games keep reaching the positions that only a poor opponent leads to.
entropy_coeff: 0.2
kl_coeff: 0
evaluation_interval_steps: 75000
evaluation_episodes: 1000
