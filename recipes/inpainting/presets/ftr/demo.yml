# Every stage of ZITS, with the papers' networks made narrow, learns one photo of a brick wall in
# five minutes on two CPU cores. The loss is L1 alone: a discriminator needs longer to pay.
built_in: brick
steps: 700
batch_size: 8
size: 64
crop: 0
val_size: 64
masks: {style: thick}
# True maps teach the generator to follow its structure input, so a few remain to the end.
mix_start: 150
mix_end: 750
save_every: 350
validate_every: 350
log_every: 20
schedule: {lr: 6e-3, warmup: 20, decay: linear, floor: 0}
encoder_warmup: 0
encoder_gate: 1
augment: {scale: 0.25, rotation: 6}
# Holes seldom settle where a cross joint lies, so only the known pixels teach how to draw one.
losses: {known: 3, hole: 6, adversarial: 0, feature_matching: 0}
generator: {width: 16, blocks: 2}
transformer: {size: 64, width: 32, layers: 4, heads: 4}
stages:
  lama:
    steps: 300
    schedule: {lr: 6e-3, warmup: 30, decay: linear, floor: 0}
  tsr:
    steps: 1_300
    validate_every: 650
    mask_predict_from: 0
    augment: {scale: 0.25, rotation: 6}
    schedule: {lr: 1e-2, warmup: 20, decay: linear, floor: 0}
  ssu:
    steps: 40
