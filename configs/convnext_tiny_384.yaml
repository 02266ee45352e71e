base: winner
model: {backbone: convnext_tiny.fb_in22k_ft_in1k}
train: {epochs: 32, batch_size: 128, head_lr_factor: 10}
