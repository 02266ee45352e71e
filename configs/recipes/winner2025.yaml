# The 2025 winner's method: frozen backbones, eleven views, and five learned projections with class prototypes.
# The first backbone may have been trained on earlier editions' images, which inflates validation scores on those.
# Differences from the original:
# - Each backbone has separate projections, whose logits are averaged. The winner concatenated the embeddings.
# - SAM-H is omitted. The winner found that the first two backbones alone do nearly as well as all four.
# - A projection trains for ten epochs of all views. The winner used early stopping on the validation table.
# - The cosine similarities of an observation's views are averaged. The winner averaged their embeddings.
# - An edition with unknown species gets the 2022 winner's rules for them, since 2025 had none.
models:
  - config: winner2025_probe
    name: beit_fungitastic
    set: ["model.backbone=hf-hub:BVRA/beit_base_patch16_384.in1k_ft_fungitastic_384", data.image_size=384]
  - config: winner2025_probe
    name: dinov2_base
  - config: winner2025_probe
    name: dinov2_large
    set: [model.backbone=vit_large_patch14_dinov2.lvd142m, data.image_size=518]
seeds: [0, 1, 2, 3, 4]
decision: winner
