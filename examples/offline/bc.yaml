# The control: cloning the recording that record.yaml makes imitates its random play too.
algorithm: bc
dataset: runs/pendulum-data
env: Pendulum-v1  # only to evaluate on
total_updates: 6000
hidden_sizes: [64, 64]
layer_norm: true
observation_filter: MeanStdFilter
lr: [[0, 3e-3], [6000, 0]]
reproducible: true
