# best-cpu with DINOv2-B instead of DINOv2-L. It needs a third of the FLOPs, which suits a CPU without bf16.
models:
  - config: probe_convnext_base
    set: [data.image_size=224, probe.max_enlargement=1.5, infer.tta=whole]
  - config: probe_dinov2_base
    set: [data.image_size=224, probe.max_enlargement=1.35]
decision: fitted
