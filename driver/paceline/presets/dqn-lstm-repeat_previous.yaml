# DQN with memory names the suit of an earlier card, in POPGym. Needs the popgym extra.
algorithm: dqn
env: popgym:popgym-RepeatPreviousEasy-v0
total_steps: 20000
num_envs_per_worker: 4
recurrent: lstm
recurrent_size: 32
hidden_sizes: [64]
gamma: 0.5
lr: 3e-3
evaluation_interval_steps: 4000
