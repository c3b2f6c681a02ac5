# Needs the `box2d` extra. Close to the RL Zoo's PPO settings.
env: LunarLanderContinuous-v3
steps: 400000
rollout_steps: 256
epochs: 6
gamma: 0.999
gae_lambda: 0.98
network:
  log_std: -0.5
greedy: true
save_every: 100000
validate_every: 100000
log_every: 10000
