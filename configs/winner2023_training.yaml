# The 2023 winner's training: the 2022 winner's, on train + val, with images of unknown species and a poison loss.
base: winner
data: {train_on_val: true}
train: {unknown_weight: 1, poison_weight: 1}
