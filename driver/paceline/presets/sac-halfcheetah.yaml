# Long, and never trained to its end: SAC makes HalfCheetah run. Needs the mujoco extra.
algorithm: sac
env: HalfCheetah-v5
total_steps: 1000000
num_steps_sampled_before_learning_starts: 5000
lr: 7e-4
metrics_num_episodes_for_smoothing: 10
evaluation_interval_steps: 10000
evaluation_episodes: 5
