# A useful tracker from a folder of photos, on a CPU: new heads on a frozen ImageNet ResNet-18.
steps: 3000
save_every: 250
validate_every: 1500
photo_clips: 24
schedule: {lr: 3e-3, warmup: 100}
pairs: {negatives: 0.25, vanished: 0.5}
model:
  backbone: timm/resnet18.a1_in1k
  pretrained: true
  frozen: true
  stages: [4, 8, 16]
  template_size: 64
  search_size: 160
  template_context: 0.3
  width: 64
tracker: {anchor: 0.25, momentum: 0.8}
