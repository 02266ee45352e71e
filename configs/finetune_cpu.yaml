# finetune.yaml with a small network and small images: a fold of a few thousand images takes minutes on 2 cores.
base: finetune
model: {backbone: convnext_atto.d2_in1k}
data: {image_size: 128}
train: {epochs: 3}
