# A useful tracker from a folder of photos, on a CPU: new heads on a frozen ImageNet ResNet-18.
steps: 2500
save_every: 250
validate_every: 1250
photo_clips: 24
schedule: {lr: 3e-3, warmup: 100}
model:
  backbone: timm/resnet18.a1_in1k
  pretrained: true
  frozen: true
  stages: [4, 8, 16]
  template_size: 64
  search_size: 160
  template_context: 0.3
  width: 64
