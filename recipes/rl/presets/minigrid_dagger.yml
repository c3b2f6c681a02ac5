# DAgger with the shortest-path expert, and then PPO.
config: minigrid
env: MiniGrid-DoorKey-8x8-v0
expert: shortest_path
stages:
  dagger:
    steps: 30000
    losses: {imitation: 1, value: 0.5}
    teacher_forcing: [1, 0, 0]
    lr: 2.0e-3
    rollout_steps: 32
steps: 20000
schedule:
  lr: 2.0e-4
  decay: linear
