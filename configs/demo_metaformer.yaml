base: demo_convnext
model: {backbone: metaformer_nano}
train: {epochs: 12, lr: 1.0e-3, head_lr_factor: 1}
