# The dense UNETR baseline for `brats`.
config: brats
model: {prune_ratio: 0}
