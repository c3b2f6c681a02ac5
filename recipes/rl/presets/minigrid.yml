# PPO for small MiniGrid tasks whose mission never changes. Choose another with --env.
env: MiniGrid-DoorKey-5x5-v0
observe: [image, direction]
steps: 50000
rollout_steps: 128  # Long enough for most rollouts to hold a reward.
epochs: 4
schedule:
  decay: constant
validate_every: 25000
