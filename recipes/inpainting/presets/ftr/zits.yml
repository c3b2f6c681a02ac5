# ZITS at 256×256, as in the paper. It is meant for several GPUs and days.
lama: false
steps: 50_000
batch_size: 32
size: 256
crop: 0
mix_start: 8_000
mix_end: 20_000
save_every: 1_000
validate_every: 2_000
log_every: 100
schedule: {lr: 3e-4, warmup: 0, decay: step, every: 400_000, factor: 0.5, floor: 0}
discriminator_lr: 1e-4
encoder_warmup: 2_000
structure: {sigma: 3.0, sigma_512: 3.75}
losses: {known: 10, hole: 0, adversarial: 10, feature_matching: 100, r1: 0.001, perceptual: 30}
generator: {width: 64, blocks: 9}
discriminator: {width: 64}
encoder: {blocks: 3}
transformer: {size: 256, width: 256, layers: 16, heads: 8}
upsampler: {width: 64}
stages:
  lama:
    steps: 800_000
    schedule: {lr: 1e-3, warmup: 0, decay: constant}
  tsr:
    steps: 0
    epochs: 15
    mask_predict_from: 0.8
    schedule: {lr: 4.24e-4, warmup: 1_500, decay: cosine, floor: 0.1}
  ssu:
    steps: 4_000
    schedule: {lr: 3e-4}
