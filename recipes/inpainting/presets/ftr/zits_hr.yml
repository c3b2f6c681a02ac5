# ZITS for large images: the last stage's batches move between 512 and 256 pixels.
config: zits
batch_size: 18
max_size: 512
size_period: 1_000
val_size: 512
validate_every: 5_000
schedule: {every: 40_000}
stages:
  lama: {batch_size: 32}
  tsr: {batch_size: 32}
  ssu: {batch_size: 32}
