# The paper's model for the 13 abdominal organs of BTCV: 5000 epochs of 18 scans.
steps: 45000
batch_size: 8
save_every: 900
validate_every: 900
labels:
  spleen: 1
  right kidney: 2
  left kidney: 3
  gallbladder: 4
  oesophagus: 5
  liver: 6
  stomach: 7
  aorta: 8
  inferior vena cava: 9
  portal and splenic vein: 10
  pancreas: 11
  right adrenal gland: 12
  left adrenal gland: 13
key_labels: [1, 2, 3, 4, 6, 7, 8, 11]
model:
  window: [96, 96, 96]
  width: 768
  depth: 12
  heads: 12
  drop_path: 0.1
  prune_ratio: 0.9
  prune_after: [2, 5, 8]
  completion_width: 768
  completion_heads: 12
  decoder: patch8_pooled
  features: 16
preprocessing:
  spacing: [1.5, 1.5, 2.0]
  normalise: range
  input_range: [-958, 326]
  output_range: [-1, 1]
  crop: true
augmentation: {flip: 0.2, quarter_turn: 0.2}
inference: {blend: uniform}
schedule: {lr: 1.34375e-4, warmup: 450}
