# The paper's S-Tiny: 20 epochs of 1.35 million samples, the learning rate halved every third epoch.
steps: 843750
batch_size: 32
save_every: 5000
validate_every: 20000
schedule: {lr: 1e-4, warmup: 0, decay: step, every: 126562, factor: 0.5, floor: 0.01}
model:
  backbone: s_tiny
  pretrained: true
  stride: 16
  template_size: 128
  search_size: 256
  template_context: 0.2
  search_context: 2
  width: 256
  correlation: dot
  output_scale: 0.1
  dynamic_search: true
  projector_width: 2048
  predictor_width: 512
tracker: {size_rate: 0.765, update_every: 150, appearance: 0, redetect: false}
pairs:
  negatives: 0.1
  context: 4
  context_range: 3
  scale: 0.35
  shift: 0.1875
  dynamic_jitter: 0
  cache_crops: true
loss: {rival: 0, transitive: 0.5, regulariser: 0.5, absent: 0.25, positives: box}
