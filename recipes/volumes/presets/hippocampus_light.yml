# Smaller patches and a light decoder leave most of the work to the encoder, so that pruning pays
# on a CPU.
config: hippocampus
steps: 4000
model:
  decoder: patch4
  features: 16
  width: 48
  depth: 6
  heads: 2
  prune_ratio: 0.75
  prune_after: [0, 2, 4]
  completion_width: 48
  completion_heads: 2
