# No fine-tuning: heads on frozen embeddings, validated out of fold and then fitted on train + val.
model: {backbone: vit_base_patch14_dinov2.lvd142m}
data: {image_size: 224, train_on_val: true, unknown_share: 0.1}
probe: {heads: [prototypes, projection]}
infer: {tta: centre, scale: 1}
