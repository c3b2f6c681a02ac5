# The paper's model for the Decathlon's Task01_BrainTumour: 533 epochs of 387 scans.
config: btcv
steps: 206271
batch_size: 3
save_every: 3870
validate_every: 3870
channels: 4
labels: {edema: 1, non-enhancing tumor: 2, enhancing tumour: 3}
regions: {TC: [2, 3], WT: [1, 2, 3], ET: [3]}
key_labels: []
fold: 0
model:
  window: [128, 128, 128]
  drop_path: 0
  prune_ratio: 0.75
preprocessing:
  spacing: [1, 1, 1]
  normalise: nonzero
schedule: {lr: 6.71875e-5, warmup: 5031}
cross_entropy: 0
