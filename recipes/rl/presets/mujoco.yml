# Needs the `mujoco` extra. After the PPO paper's settings. Choose another robot with --env.
env: Hopper-v5
steps: 1000000
envs: 8
rollout_steps: 256
batch_size: 128
epochs: 10
entropy_weight: 0
schedule:
  lr: 3.0e-4
network:
  log_std: -0.5
greedy: true
tasks: 32
val_tasks: 8
save_every: 100000
validate_every: 100000
log_every: 10000
