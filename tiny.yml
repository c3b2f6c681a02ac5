batch_size: 6
crop: 0
discriminator:
  width: 4
encoder_warmup: 1
generator:
  blocks: 1
  width: 4
log_every: 1
mix_end: 3
mix_start: 1
save_every: 1
size: 48
stages:
  lama:
    steps: 3
  ssu:
    steps: 3
  tsr:
    steps: 3
steps: 4
threads: 1
transformer:
  heads: 2
  size: 32
  width: 8
upsampler:
  width: 4
val_size: 48
validate_every: 0
