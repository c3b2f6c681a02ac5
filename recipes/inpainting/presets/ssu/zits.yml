# SSU as its authors train it.
steps: 4_000
batch_size: 32
size: 256
save_every: 1_000
validate_every: 1_000
log_every: 100
schedule: {lr: 3e-4}
upsampler: {width: 64}
