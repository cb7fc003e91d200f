# MAPPO spreads three agents over three landmarks. Needs the pettingzoo extra.
algorithm: ppo
env: mpe2.simple_spread_v4:parallel_env
central_critic: true
total_steps: 900000
# The env takes most of the time.
num_workers: 2
num_envs_per_worker: 16
rollout_fragment_length: 25
train_batch_size: 2400
minibatch_size: 600
training_intensity: 8
hidden_sizes: [128, 128]
observation_filter: MeanStdFilter
reward_scale: auto
# A move pays off within a few steps, and later rewards only add the other agents' noise.
gamma: 0.85
lambda_: 0.5
lr: [[0, 3e-3], [900000, 3e-4]]
entropy_coeff: 0.02
kl_coeff: 0
evaluation_interval_steps: 150000
evaluation_episodes: 200
