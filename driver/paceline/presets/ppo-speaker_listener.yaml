# MAPPO trains a speaker and a listener, with a policy for each. Needs the pettingzoo extra.
algorithm: ppo
env: mpe2.simple_speaker_listener_v4:parallel_env
policies: separate
central_critic: true
total_steps: 600000
num_workers: 2
num_envs_per_worker: 16
rollout_fragment_length: 25
train_batch_size: 800
minibatch_size: 400
training_intensity: 6
observation_filter: MeanStdFilter
reward_scale: auto
gamma: 0.9
lambda_: 0.8
lr: [[0, 3e-3], [600000, 3e-4]]
# The bonus can hold the speaker at random words, so it falls to 0 until they have a meaning. It
# then returns, for a speaker that has one word for two landmarks to try the third.
entropy_coeff: [[0, 0.02], [200000, 0], [300000, 0], [400000, 0.03]]
kl_coeff: 0
evaluation_interval_steps: 100000
evaluation_episodes: 300
