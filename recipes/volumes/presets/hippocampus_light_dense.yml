# The dense baseline for `hippocampus_light`.
config: hippocampus_light
model: {prune_ratio: 0}
