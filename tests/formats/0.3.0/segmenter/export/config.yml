init: null
data: null
val_data: null
seed: 0
steps: 30
schedule_steps: 50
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
save_minutes: 0.0
max_hours: 0.0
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
channels: 1
labels: {label_1: 1, label_2: 2}
regions: {}
key_labels: []
fold: null
fold_seed: 12345
init_encoder: null
model:
  window: [16, 16, 16]
  width: 12
  depth: 3
  heads: 4
  drop_path: 0.3
  prune_ratio: 0.5
  prune_after: [0, 1, 2]
  temperature: 1.0
  gumbel_noise: true
  share_scorer: false
  completion_width: 12
  completion_depth: 1
  completion_heads: 4
  decoder: patch8
  features: 2
preprocessing:
  spacing: [1.0, 1.0, 1.0]
  normalise: zscore
  input_range: [-175.0, 250.0]
  output_range: [0.0, 1.0]
  crop: false
augmentation:
  foreground: 0.5
  flip_axes: [0, 1, 2]
  flip: 0.5
  quarter_turn: 0.0
  warp: 0.0
  warp_degrees: 15.0
  warp_zoom: 0.15
  warp_voxels: 3.0
  gain: 0.1
  offset: 0.1
  intensity: 0.1
inference:
  overlap: 0.5
  blend: gaussian
  mirror_axes: []
  batch_size: 4
schedule: {lr: 0.01, warmup: 1, decay: cosine, floor: 0.0, every: 100000, factor: 0.5}
weight_decay: 0.05
layer_decay: 0.75
cross_entropy: 1.0
