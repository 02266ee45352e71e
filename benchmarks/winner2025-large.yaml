# The head and the rules of winner2025-cpu on the embeddings of best-cpu, so that only the method differs.
models:
  - config: winner2025_probe
    name: convnext_base
    set: [model.backbone=convnext_base.fb_in22k_ft_in1k, data.image_size=192, infer.tta=whole]
  - config: winner2025_probe
    name: dinov2_large
    set: [model.backbone=vit_large_patch14_dinov2.lvd142m, data.image_size=196, infer.tta=centre]
set: [probe.projection_epochs=12, probe.projection_lr=1.0e-4]
decision: winner
