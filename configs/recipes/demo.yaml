# Every stage, at a size that takes a few minutes and downloads nothing.
models:
  - config: demo_metaformer
  - config: demo_convnext
# Without mixup these small networks are as confident on unknown species as on known ones.
set: [data.unknown_share=0.2, augment.mixup=1]
second_round: {set: [train.epochs=6, train.lr=5e-4], balanced: true}
decision: fitted
