base: resnet50
model: {method: s3n}
