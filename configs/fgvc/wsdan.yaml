base: resnet50
model: {method: wsdan}
