# LaMa at 256×256: the first stage of `zits` alone, with the augmentations of LaMa's own program.
config: zits
lama: true
save_every: 2_000
augment:
  perspective: 0.06
  scale: 0.3
  rotation: 40
  optical: 0.05
  clahe: 4
  brightness: 0.2
  contrast: 0.2
  hue: 5
  saturation: 30
  value: 5
