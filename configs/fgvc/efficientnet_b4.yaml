base: resnet50
model: {backbone: efficientnet_b4.ra2_in1k}
