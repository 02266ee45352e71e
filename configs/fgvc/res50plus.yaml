base: resnet50
model: {method: res50plus}
