# LaMa at 256×256, as ZITS's authors train it: the first stage of `zits`, alone.
config: zits
lama: true
save_every: 2_000
