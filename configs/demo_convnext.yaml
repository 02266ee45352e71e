# Small enough to learn the synthetic demo from scratch in seconds.
model: {backbone: test_convnext, pretrained: false, drop_path: 0}
data: {image_size: 64}
augment: {min_crop_area: 0.6, randaugment_ops: 0, erasing: 0.1}
train: {epochs: 20, batch_size: 32, lr: 2.0e-3, head_lr_factor: 2}
