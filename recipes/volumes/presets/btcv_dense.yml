# The dense UNETR baseline for `btcv`.
config: btcv
model: {prune_ratio: 0}
