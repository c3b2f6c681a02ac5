# The dense UNETR baseline for `demo`.
config: demo
model: {prune_ratio: 0}
