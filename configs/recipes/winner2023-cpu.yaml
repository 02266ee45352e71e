# The 2023 winner's method, sized for 2 cores. Differences, in addition to those in winner2023.yaml:
# - One ConvNeXt-T at 128 px replaces the two MetaFormers, whose weights cannot be downloaded automatically.
# - It trains for three epochs with frozen early blocks, and initializes the head from prototypes to compensate.
# - It scores five crops of each test image.
# The two extra losses apply only to data with images labeled unknown, and with a poison list.
models:
  - config: convnext_tiny_quick
    set: [train.epochs=3, data.train_on_val=true, train.unknown_weight=1, train.poison_weight=1]
tta: five-crop
decision: entropy
