# SAC with hindsight moves a robot's gripper to any point. Needs the robotics extra.
algorithm: sac
env: gymnasium_robotics:FetchReach-v4
hindsight: true
total_steps: 10000
training_intensity: 64
train_batch_size: 256
hidden_sizes: [64, 64]
observation_filter: MeanStdFilter
gamma: 0.95
lr: 2e-3
tau: 0.02
initial_alpha: 0.1
info_keys: [is_success]
evaluation_interval_steps: 2000
