# Makes the dataset for the other configs here: 30,000 steps of random play, and then 10,000 of a
# SAC policy that stops learning when it can swing Pendulum up, but not yet hold it there.
#   paceline train examples/offline/record.yaml --out runs/pendulum-data
algorithm: sac
env: Pendulum-v1
record_transitions: true
total_steps: 40000
num_steps_sampled_before_learning_starts: 30000
training_intensity: 32
train_batch_size: 128
hidden_sizes: [64, 64]
lr: [[32400, 3e-3], [32401, 0]]
gamma: 0.98
tau: 0.02
num_workers: 0
reproducible: true
seed: 0
