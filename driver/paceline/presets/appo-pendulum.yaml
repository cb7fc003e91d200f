# APPO swings Pendulum up.
algorithm: appo
env: Pendulum-v1
total_steps: 320000
num_envs_per_worker: 16
rollout_fragment_length: 50
training_intensity: 4
train_batch_size: 800
minibatch_size: 400
observation_filter: MeanStdFilter
reward_scale: auto
gamma: 0.95
lambda: 0.8
standardize_advantages: true
clip_param: 0.2
entropy_coeff: 0
lr: [[0, 2e-3], [320000, 2e-4]]
metrics_num_episodes_for_smoothing: 20
evaluation_interval_steps: 32000
