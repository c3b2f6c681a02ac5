# Every stage of ZITS, with the papers' networks made narrow, learns one photo of a brick wall in
# three minutes on two CPU cores. The loss is L1 alone: a discriminator needs longer to pay.
built_in: brick
steps: 80
batch_size: 8
size: 64
crop: 0
val_size: 64
masks: {style: thick}
mix_start: 0
mix_end: 0
save_every: 200
validate_every: 200
log_every: 20
schedule: {lr: 5e-4, warmup: 0, decay: linear, floor: 0}
encoder_warmup: 0
augment: {scale: 0.25, rotation: 6}
losses: {known: 0.5, hole: 6, adversarial: 0, feature_matching: 0}
generator: {width: 16, blocks: 2}
transformer: {size: 64, width: 48, layers: 2, heads: 4}
stages:
  lama:
    steps: 1_000
    schedule: {lr: 6e-3, warmup: 30, decay: linear, floor: 0}
  tsr:
    steps: 750
    mask_predict_from: 1
    schedule: {lr: 3e-3, warmup: 20, decay: linear, floor: 0}
  ssu:
    steps: 40
