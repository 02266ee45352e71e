# Fast fine-tuning, for any pretrained backbone: set model.backbone and data.image_size.
model: {backbone: convnext_tiny.fb_in22k_ft_in1k, drop_path: 0}
augment: {min_crop_area: 0.35, randaugment_ops: 0, erasing: 0}  # a short run does not overfit
train:
  epochs: 4
  batch_size: 32
  lr: auto
  head_lr_factor: 1
  warm_start: true   # initialize the head from class prototypes, which saves an epoch
  prototype_blend: 0.5  # interpolate the final head halfway to the prototypes
  warmup_epochs: 0.3
  freeze: 0.5        # the backward pass stops at half the depth
  early_share: 0.67  # this fraction of the steps uses smaller images, or half of a ViT's patches
