# The paper's ensemble. Put the published MetaFormer weights in weights/ first:
# https://github.com/dqshuai/MetaFormer#model-zoo
models:
  - {config: metaformer_0_384, set: [model.weights=weights/metafg_0_inat21_384.pth]}
  - {config: metaformer_1_384, set: [model.weights=weights/metafg_1_inat21_384.pth]}
  - {config: metaformer_2_384, set: [model.weights=weights/metafg_2_inat21_384.pth]}
  - {config: metaformer_2_384, name: metaformer_2_384_in21k, set: [model.weights=weights/metafg_2_21k_384.pth]}
  - config: convnext_tiny_384
  - config: convnext_base_384
  - config: convnext_large_384
tta: multi-scale
second_round: {set: [train.epochs=16]}
decision: winner
