# TSR as in the paper: twelve epochs, then three with partly filled holes.
epochs: 15
mask_predict_from: 0.8
batch_size: 32
save_every: 2_000
validate_every: 2_000
log_every: 100
schedule: {lr: 4.24e-4, warmup: 1_500, decay: cosine, floor: 0.1}
structure: {sigma: 3.0, sigma_512: 3.75}
transformer: {size: 256, width: 256, layers: 16, heads: 8}
