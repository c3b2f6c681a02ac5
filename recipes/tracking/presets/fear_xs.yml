# FEAR-XS, and a few minutes of fine-tuning it. `--init fear-xs` starts from these settings.
config: s_tiny
steps: 100
batch_size: 8
save_every: 50
validate_every: 100
schedule: {lr: 1e-4, warmup: 10, decay: cosine, floor: 0}
model:
  architecture: fear
  pretrained: false
  output_scale: 1
  dynamic_search: false
  head_filtration: false
  projector_width: 0
tracker:
  adaptation: 0
  update_every: 10
  appearance: 15
  score_offset: 3  # From benchmarks/tracker_redetection.py --calibrate.
  momentum: 0.8
  redetect: true
