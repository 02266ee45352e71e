# The 2025 winner's head: class prototypes in a learned projection of the backbone's output, from 11 views per image.
base: probe_dinov2_base
model: {metadata: false}
data: {image_size: 434, unknown_share: 0}
probe:
  heads: [projection]
  features: [output]
  projection_hidden: 2048
  projection_width: 768
  projection_dropout: 0
  projection_infonce: 1
  projection_batch_size: 64
  projection_lr: 1.0e-5
  projection_epochs: 110  # each epoch samples one of an image's 11 views
  projection_max_updates: 100000
infer: {tta: crops-and-turns}
