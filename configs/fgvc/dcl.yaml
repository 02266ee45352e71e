base: resnet50
model: {method: dcl}
