# The paper's S-Small: S-Tiny with a ResNet-50 for its backbone.
config: s_tiny
model: {backbone: s_small}
