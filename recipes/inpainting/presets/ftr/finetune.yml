# Adapt published LaMa weights, given with --init, to your photos. Crops keep the photos' shapes,
# and the learning rate is low, with a warm-up for a discriminator that may start fresh.
config: lama
steps: 3_000
batch_size: 8
size: 512
keep_aspect: true
crop: 256
save_every: 500
validate_every: 250
ema_decay: 0.99
schedule: {lr: 1e-4, warmup: 200, decay: cosine, floor: 0.1}
discriminator_lr: 1e-4
losses: {hole: 10, adversarial: 1, feature_matching: 10}
