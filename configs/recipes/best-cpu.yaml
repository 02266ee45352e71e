# Probes on frozen backbones of two families, with ensemble weights fitted out of fold. On a CPU they far outperform
# fine-tuning. One uses the whole image and the other a center crop. The image size is reduced for small images.
models:
  - config: probe_convnext_base
    set: [data.image_size=224, probe.max_enlargement=1.5, infer.tta=whole]
  - config: probe_dinov2_large
    set: [data.image_size=196, probe.max_enlargement=1.55]
decision: fitted
