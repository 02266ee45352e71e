# Requires the published weights: model.weights=FILE, from https://github.com/dqshuai/MetaFormer#model-zoo
base: winner
model: {backbone: metaformer_2}
