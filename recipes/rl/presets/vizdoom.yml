# First-person 3-D from pixels. Needs the `vizdoom` extra. For a maze, add
# --env VizdoomMyWayHome-v1 --network.memory gru, and millions of steps.
env: VizdoomBasic-v1
env_kwargs:
  frame_skip: 4
  screen_resolution: RES_160X120
observe: [screen]
image_size: 64
steps: 80000
envs: 8
rollout_steps: 64
batch_size: 128
epochs: 3
schedule:
  lr: 5.0e-4
network:
  hidden: []
save_every: 20000
validate_every: 20000
