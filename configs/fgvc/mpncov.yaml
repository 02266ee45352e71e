base: resnet50
model: {method: mpncov, output_stride: 16}
