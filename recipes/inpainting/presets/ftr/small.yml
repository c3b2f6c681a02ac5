# The best that two CPU cores give in half an hour. A discriminator or a perceptual network would
# not repay its time in a run this short, so the loss is L1 alone.
lama: false
steps: 150
batch_size: 4
crop: 0
mix_start: 0
mix_end: 30
save_every: 100
validate_every: 150
log_every: 50
schedule: {lr: 3e-4}
encoder_warmup: 20
structure: {sigma: 2.0}
losses: {adversarial: 0, feature_matching: 0}
generator: {width: 16, blocks: 3, blend: true}
transformer: {size: 128, width: 48, layers: 2, heads: 4}
stages:
  lama:
    steps: 2_000
    batch_size: 8
    crop: 128
    validate_every: 500
    schedule: {lr: 3e-3, warmup: 100, floor: 0.01}
  tsr:
    steps: 500
    batch_size: 8
    schedule: {lr: 3e-3, warmup: 50}
  ssu:
    steps: 150
    batch_size: 8
