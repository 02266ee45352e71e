# The 2025 winner's method, sized for 2 cores. In addition to the differences in winner2025.yaml, it uses ConvNeXt-B
# instead of BEiT and DINOv2-L, small images, one view, and a single projection with a higher learning rate.
models:
  - config: winner2025_probe
    name: convnext_base
    set: [model.backbone=convnext_base.fb_in22k_ft_in1k, data.image_size=192]
  - config: winner2025_probe
    name: dinov2_base
    set: [data.image_size=168]
set: [infer.tta=whole, probe.projection_epochs=12, probe.projection_lr=1.0e-4]
decision: winner
