base: resnet50
model: {backbone: densenet161.tv_in1k, method: maxent}
