base: probe_dinov2_base
model: {backbone: convnext_base.fb_in22k_ft_in1k}
data: {image_size: 192}
