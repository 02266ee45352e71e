# The overlap paper's methods on one small backbone, with two seeds each, sized for 2 cores.
models:
  - {config: fgvc/resnet50, name: plain}
  - config: fgvc/maxent
  - config: fgvc/mpncov
  - {config: fgvc/wsdan, set: [model.method_options.maps=8]}
  - config: fgvc/s3n
  - {config: fgvc/dcl, set: [model.method_options.regions=4]}
seeds: [0, 1]
set:
  - model.backbone=resnet18.a1_in1k
  - data.image_size=96
  - train.freeze=0.5
  - train.epochs=3
  - train.lr=1e-3
  - train.warmup_epochs=0.3
tta: centre
decision: fitted
