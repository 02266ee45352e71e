# The 2022 winner's training, reduced for 2 cores: small images, few epochs and frozen early blocks.
model: {backbone: convnext_tiny.fb_in22k_ft_in1k}
data: {image_size: 128}
augment: {min_crop_area: 0.35}
train: {epochs: 6, batch_size: 32, lr: 3.0e-4, freeze: 0.4}
