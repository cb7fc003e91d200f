# IQL learns to hold Pendulum up from the recording that record.yaml makes.
algorithm: iql
dataset: runs/pendulum-data
env: Pendulum-v1  # only to evaluate on
total_updates: 6000
hidden_sizes: [64, 64]
layer_norm: true
observation_filter: MeanStdFilter
lr: [[0, 3e-3], [6000, 0]]
critic_lr: [[0, 1e-2], [6000, 0]]
gamma: 0.98
tau: 0.05
expectile: 0.9
reproducible: true
