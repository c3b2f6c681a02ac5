# The RL Zoo's PPO settings for CartPole.
env: CartPole-v1
steps: 100000
envs: 8
rollout_steps: 32
batch_size: 256
epochs: 20
gamma: 0.98
gae_lambda: 0.8
clip_decay: true
entropy_weight: 0
value_weight: 1  # The Zoo's 0.5, because the value loss here is half the squared error.
network:
  normalise_observations: false
  normalise_rewards: false
greedy: true
