# The default on a GPU. Probes on frozen backbones always run. The dataset size selects the validation scheme.
# With the published MetaFormer weights, add: {config: metaformer_2_384, set: [model.weights=FILE, data.fold=0]}
models:
  - config: probe_dinov2_large
    set: &large_images [data.image_size=448, probe.max_enlargement=2, infer.tta=whole-and-centre]
  - config: probe_convnext_base
    set: [data.image_size=384, probe.max_enlargement=2, infer.tta=whole-and-centre]

  # Small datasets: fitting the ensemble weights requires every observation, so the models are cross-validated.
  - {config: probe_dinov2_base, set: *large_images, max_photos: 30000}
  - {config: finetune, name: convnext_base_cv, set: [model.backbone=convnext_base.fb_in22k_ft_in1k], cv: true, max_photos: 30000}

  # Large datasets: one validation fold is enough, and the second round trains on it too.
  - config: finetune
    name: convnext_base
    min_photos: 30000
    set: [model.backbone=convnext_base.fb_in22k_ft_in1k, data.fold=0, train.batch_size=128, train.freeze=0.25, train.epochs=8]
  - config: finetune
    name: dinov2_base
    min_photos: 30000
    set: [model.backbone=vit_base_patch14_dinov2.lvd142m, data.image_size=336, data.fold=0, train.batch_size=128, train.freeze=0.25, train.epochs=8]
set: [data.unknown_share=0.1]
second_round: {set: [train.epochs=1, train.early_share=0, train.warmup_epochs=0.1], balanced: true}
decision: fitted
