# The shortest useful fine-tuning: the head is initialized from prototypes, and only the last blocks are trained.
base: convnext_tiny_cpu
train: {epochs: 2, lr: 1.0e-4, head_lr_factor: 1, freeze: 0.7, warm_start: true}
