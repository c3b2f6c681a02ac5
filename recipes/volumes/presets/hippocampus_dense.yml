# The dense UNETR baseline for `hippocampus`.
config: hippocampus
model: {prune_ratio: 0}
