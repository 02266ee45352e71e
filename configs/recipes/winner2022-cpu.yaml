# The 2022 winner's stages, sized for 2 cores. Initializing the head from prototypes compensates for the short training.
# The MetaFormer is small and trained from scratch, so its ensemble weight is low.
models:
  - config: convnext_tiny_quick
  - config: demo_metaformer
    name: metaformer_nano
    set: [train.epochs=8, augment.min_crop_area=0.35]
    weight: 0.15
tta: five-crop
second_round: {set: [train.epochs=1, train.warmup_epochs=0.3, train.lr=1e-4]}
decision: winner
