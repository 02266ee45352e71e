base: probe_dinov2_base
model: {backbone: vit_large_patch14_dinov2.lvd142m}
