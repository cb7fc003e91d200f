# Long: FlashSAC, narrowed for a CPU, makes Hopper hop. Needs the mujoco extra.
algorithm: flash_sac
env: Hopper-v5
total_steps: 100000
training_intensity: 64
train_batch_size: 128
num_steps_sampled_before_learning_starts: 5000
hidden_sizes: [32, 32]
critic_hidden_sizes: [64, 64]
n_step: 3
lr: [[0, 1e-3], [100000, 1e-4]]
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 5000
evaluation_episodes: 5
