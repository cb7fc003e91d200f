# DQN with hindsight flips 15 bits into any pattern, which chance hardly ever does.
algorithm: dqn
env: paceline.envs:BitFlipping
env_config: {bits: 15}
hindsight: true
total_steps: 20000
num_envs_per_worker: 8
rollout_fragment_length: 15
training_intensity: 16
train_batch_size: 128
hidden_sizes: [256]
gamma: 0.9
lr: [[0, 3e-3], [20000, 3e-4]]
epsilon: [[0, 1], [5000, 0.2]]
target_network_update_freq: 500
info_keys: [is_success]
evaluation_interval_steps: 4000
evaluation_episodes: 40
