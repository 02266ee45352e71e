base: resnet50
model: {backbone: resnext50_32x4d.a1h_in1k}
