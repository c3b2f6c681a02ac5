# The Decathlon's Task04_Hippocampus, with a network small enough for half an hour on a CPU.
steps: 6000
batch_size: 2
save_every: 250
validate_every: 1000
labels: {Anterior: 1, Posterior: 2}
model:
  window: [32, 48, 32]
  width: 96
  depth: 8
  prune_ratio: 0.5
  prune_after: [1, 3, 5]
  completion_width: 96
  features: 8
augmentation:
  flip_axes: [0]  # The cases are of both sides, and the labels tell front from back.
  warp: 0.8
  gain: 0.5
  offset: 0.5
  intensity: 0.2
inference:
  mirror_axes: [0]
schedule: {lr: 1.0e-2, warmup: 100}
