# The 2022 winner's training, for any backbone. The learning rate is 5e-5 x batch_size / 512.
data: {image_size: 384}
train: {epochs: 64, batch_size: 1024, lr: 1.0e-4, head_lr_factor: 1, loss: seesaw}
