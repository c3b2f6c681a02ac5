init: null
data: data
val_data: null
seed: 0
steps: 5
schedule_steps: 5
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
mask_predict_from: 0.8
init_step: 0
augment: {perspective: 0.0, scale: 0.0, rotation: 0.0, optical: 0.0, clahe: 0.0, brightness: 0.0, contrast: 0.0,
  hue: 0.0, saturation: 0.0, value: 0.0}
transformer: {size: 32, width: 8, layers: 2, heads: 2}
schedule: {lr: 0.003, warmup: 20, decay: cosine, floor: 0.1, every: 100000, factor: 0.5}
