# One kind of picture at 64×64, with the papers' networks, in 14 minutes on two CPU cores.
# The loss is L1 alone. The preset `sharp` adds the papers' others afterwards.
lama: false
steps: 800
batch_size: 8
size: 64
crop: 0
val_size: 64
masks: {style: medium}
mix_start: 50
mix_end: 850
encoder_gate: 0.3
save_every: 200
validate_every: 400
log_every: 50
weight_decay: 0.1
schedule: {lr: 2e-3, warmup: 20, decay: linear, floor: 0}
# Mild, to suit aligned pictures. Without any, a few hundred photos are learnt by heart.
augment: {perspective: 0.03, scale: 0.05, rotation: 4, brightness: 0.1, contrast: 0.1}
losses: {known: 3, hole: 6, adversarial: 0, feature_matching: 0}
generator: {width: 16, blocks: 3}
stages:
  lama:
    steps: 4_000
    validate_every: 500
    schedule: {lr: 4e-3, warmup: 30, decay: linear, floor: 0}
  tsr:
    steps: 1_000
    mask_predict_from: 0
    augment: {perspective: 0.03, scale: 0.05, rotation: 4}
    schedule: {lr: 3e-3, warmup: 20, decay: linear, floor: 0}
