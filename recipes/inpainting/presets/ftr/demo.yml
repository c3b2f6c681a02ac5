# Every stage of ZITS, with the papers' networks made narrow, learns one photo of a brick wall in
# eight minutes on two CPU cores. The loss is L1 alone: a discriminator needs longer to pay.
built_in: brick
steps: 900
batch_size: 8
size: 64
crop: 0
val_size: 64
masks: {style: thick}
# True maps teach the generator to follow its structure input, so a few remain to the end.
mix_start: 150
mix_end: 1_100
save_every: 300
validate_every: 300
log_every: 20
# The encoder's gates start at 0, and stay shut at a fine-tuning rate.
schedule: {lr: 3e-3, warmup: 20, decay: linear, floor: 0}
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
    steps: 1_400
    validate_every: 700
    mask_predict_from: 0
    augment: {scale: 0.25, rotation: 6}
    schedule: {lr: 3e-3, warmup: 20, decay: linear, floor: 0}
  ssu:
    steps: 40
