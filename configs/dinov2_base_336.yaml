model: {backbone: vit_base_patch14_dinov2.lvd142m}
data: {image_size: 336}
augment: {min_crop_area: 0.25}
train: {epochs: 12, batch_size: 128, lr: 5.0e-5, layer_decay: 0.8, head_lr_factor: 2, warm_start: true, ema: 0.999}
