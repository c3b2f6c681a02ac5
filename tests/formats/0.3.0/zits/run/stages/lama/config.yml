init: null
data: data
val_data: null
seed: 0
steps: 40
schedule_steps: 40
batch_size: 2
accumulate: 1
workers: null
threads: 1
precision: fp32
plain: false
compile: null
deterministic: false
cache_dir: ~/.cache/steadyloop
save_every: 100
save_minutes: 0
max_hours: 0
validate_every: 1000
log_every: 1
log_with: []
keep: 1
test_data: null
group_by: null
epochs: null
graphs: true
sync_batch_norm: true
timeout_minutes: 120.0
restarts: 0
skip_bad_steps: 0
auto_accumulate: false
built_in: photos
tile: 0
stream: false
stream_window: 5000
structure: {sigma: 1.5, sigma_512: 2.5, detector: null, wireframes: null}
masks:
  style: training
  files: []
  shares: []
val_masks: null
lama: true
init_step: 0
size: 48
max_size: 0
size_period: 1000
keep_aspect: false
crop: 0
val_size: 48
mix_start: 20
mix_end: 40
ema_decay: 0.9
scores: []
weight_decay: 0.0
discriminator_weight_decay: 0.0
schedule: {lr: 0.004, warmup: 20, decay: cosine, floor: 0.05, every: 100000, factor: 0.5}
discriminator_lr: 0.0001
encoder_warmup: 1
augment: {perspective: 0.0, scale: 0.0, rotation: 0.0, optical: 0.0, clahe: 0.0, brightness: 0.0, contrast: 0.0,
  hue: 0.0, saturation: 0.0, value: 0.0}
losses: {known: 1.0, hole: 10.0, adversarial: 0.02, feature_matching: 0.2, r1: 0.001, fake_only_in_hole: true,
  perceptual: 0.0, perceptual_network: timm/resnet50.a1_in1k, perceptual_batch_statistics: false}
generator: {width: 2, blocks: 1, layout: zits, blend: false, factory: null}
discriminator: {width: 1}
encoder: {blocks: 1, distances: 16, rezero: true}
transformer: {size: 32, width: 8, layers: 2, heads: 2}
upsampler: {width: 2}
stages:
  lama:
    weights: null
    steps: 240
    schedule: {lr: 0.004, warmup: 20, decay: cosine, floor: 0.05, every: 100000, factor: 0.5}
    schedule_steps: null
    batch_size: null
    accumulate: null
    save_every: null
    validate_every: null
    log_every: null
    keep: null
    size: null
    crop: null
    discriminator: null
  tsr:
    weights: null
    steps: 150
    schedule: {lr: 0.003, warmup: 20, decay: cosine, floor: 0.1, every: 100000, factor: 0.5}
    schedule_steps: null
    batch_size: null
    accumulate: null
    save_every: null
    validate_every: null
    log_every: null
    keep: null
    epochs: null
    mask_predict_from: 0.8
    augment: {perspective: 0.0, scale: 0.0, rotation: 0.0, optical: 0.0, clahe: 0.0, brightness: 0.0,
      contrast: 0.0, hue: 0.0, saturation: 0.0, value: 0.0}
  ssu:
    weights: null
    steps: 100
    schedule: {lr: 0.005, warmup: 0, decay: constant, floor: 0.0, every: 100000, factor: 0.5}
    schedule_steps: null
    batch_size: null
    accumulate: null
    save_every: null
    validate_every: null
    log_every: null
    keep: null
