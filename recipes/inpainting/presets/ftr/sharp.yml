# Train a `tiny` run, given with --init, on with the papers' losses, for firmer details.
config: tiny
steps: 1_200
mix_start: 0
mix_end: 0
# PSNR prefers blur, so no validation picks the checkpoint, and the last one is used.
validate_every: 0
schedule: {lr: 1e-3, warmup: 20}
discriminator_lr: 1e-3
discriminator: {width: 16}
losses:
  known: 10
  hole: 3
  adversarial: 3
  feature_matching: 30
  perceptual: 30
  perceptual_network: timm/resnet18.a1_in1k
stages:
  lama:
    steps: 1_200
    validate_every: 0
    schedule: {lr: 1e-3, warmup: 20}
