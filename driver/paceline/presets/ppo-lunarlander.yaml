# PPO lands LunarLander. It needs the box2d extra.
# This is what `paceline import ppo.yml --entry LunarLander-v3` prints for RL Zoo's entry,
# without its `activation: tanh`. Its scores were measured with ReLU.
algorithm: ppo
env: LunarLander-v3
total_steps: 1000000
num_envs_per_worker: 16
gamma: 0.999
lr: 0.0003
rollout_fragment_length: 1024
train_batch_size: 16384
standardize_advantages: true
lambda_: 0.98
entropy_coeff: 0.01
vf_loss_coeff: 0.5
grad_clip: 0.5
minibatch_size: 64
training_intensity: 4
clip_param: 0.2
kl_coeff: 0
hidden_sizes: [64, 64]
# Only these are added, to keep the best policy. They do not affect training.
evaluation_interval_steps: 100000
evaluation_episodes: 20
