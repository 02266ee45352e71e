# The overlap paper's baseline, and the training settings of its other methods.
model: {backbone: resnet50.a1_in1k, drop_path: 0}
data: {image_size: 448}
augment: {min_crop_area: 0.5, randaugment_ops: 0, erasing: 0}
train: {epochs: 40, batch_size: 32, lr: 2.0e-4, head_lr_factor: 5}
