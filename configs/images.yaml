# Fine-tune ResNet-50 on WebDataset shards. It needs the `text` and `images` extras.
#   python examples/make_shards.py configs/data/shapes
#   cl-runtime backtest configs/images.yaml --warmup 0.5
name: shapes
data: {history: data/shapes}
label: {column: cls, task: multiclass}
features:
  images: [jpg]
model:
  custom:
    use: ../examples/image_model.py:ImageClassifier
    options: {base: microsoft/resnet-50, size: 64}
training:
  learning_rate: 0.0005
  accumulate: 2
