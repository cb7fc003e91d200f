# Long: TD3 makes Hopper hop. Needs the mujoco extra.
algorithm: td3
env: Hopper-v5
total_steps: 1000000
num_steps_sampled_before_learning_starts: 10000
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 10000
evaluation_episodes: 5
