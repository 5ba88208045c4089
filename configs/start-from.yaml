# A new model initialized from another model's weights.
#   cl-runtime run configs/own-model.yaml --until-idle
#   cl-runtime export configs/own-model.yaml --out configs/data/exported
#   cl-runtime backtest configs/start-from.yaml
name: start-from
data: {history: data/elec2.csv.gz}
label: {column: class, task: binary}
features:
  numeric: [period, nswprice, nswdemand, vicprice, vicdemand, transfer]
model:
  custom:
    use: ../examples/own_model.py:Net
    options: {width: 32}
  start_from: data/exported # or weights.safetensors, models:/own-model@champion, hf://NAME
training: {epochs: 1}
