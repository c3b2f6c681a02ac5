# LaMa at 256×256, as ZITS's authors train it.
config: zits
lama: true
steps: 800_000
save_every: 2_000
schedule: {rate: 1e-3, decay: constant}
