# The 2023 winner's method (Ren et al., "Entropy-guided Open-set Fine-grained Fungi Recognition").
# Put the published MetaFormer weights in weights/ first: https://github.com/dqshuai/MetaFormer#model-zoo
# Differences from the authors' code:
# - The loss is a mean over images. The authors count an image of a poisonous species twice in the denominator.
# - The 37 classes with the higher entropy threshold are the 37 rarest, not those in the authors' list.
# - The test views are the 2022 winner's, whose code the authors built on.
models:
  - config: winner2023_training
    name: metaformer_0_384
    set: [model.backbone=metaformer_0, model.weights=weights/metafg_0_inat21_384.pth,
          train.epochs=80, train.batch_size=576, train.lr=5.6e-5]
  - config: winner2023_training
    name: metaformer_2_384
    set: [model.backbone=metaformer_2, model.weights=weights/metafg_2_inat21_384.pth,
          train.epochs=64, train.batch_size=288, train.lr=2.8e-5]
tta: multi-scale
decision: entropy
