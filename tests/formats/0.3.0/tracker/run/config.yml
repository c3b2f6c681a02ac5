init: null
data: data
val_data: null
seed: 0
steps: 30
schedule_steps: 50
batch_size: 4
accumulate: 1
workers: null
threads: 1
precision: fp32
plain: false
compile: null
deterministic: false
cache_dir: ~/.cache/steadyloop
save_every: 150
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
extra_data: []
extra_val_data: []
photo_clips: 12
protocol: otb
weight_decay: 0.01
schedule: {lr: 0.003, warmup: 1, decay: cosine, floor: 0.0, every: 100000, factor: 0.5}
model:
  backbone: test_resnet
  architecture: siamabc
  pretrained: false
  pretrained_file: null
  frozen: false
  stride: 8
  stages: [4]
  template_size: 32
  search_size: 64
  template_context: 0.5
  search_context: 1.5
  width: 8
  score_layers: 2
  correlation: cosine
  output_scale: 1.0
  dynamic_search: false
  head_filtration: true
  projector_width: 8
  predictor_width: 4
tracker: {smooth: true, window_influence: 0.38, penalty_k: 0.062, size_rate: 0.4, smoothing: centre, whole_pixels: false,
  dynamic_update: true, update_every: 10, adaptation: 0.1, appearance: 10.0, score_offset: 0.0, lost_below: 0.5,
  redetect: false, found_above: 0.8, anchor: 0.0, momentum: 0.0}
pairs: {negatives: 0.15, context: 3.5, context_range: 0.5, scale: 0.25, shift: 0.28, dynamic_jitter: 0.1,
  cache_crops: false, vanished: 0.0}
loss: {score: 1.5, box: 1.5, rival: 0.5, transitive: 0.1, regulariser: 0.1, absent: 0.05, positives: centre,
  signed_overlap: false}
