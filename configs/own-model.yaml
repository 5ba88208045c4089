# A PyTorch model of your own, on the Elec2 stream. Put elec2.csv.gz into configs/data/.
#   cl-runtime backtest configs/own-model.yaml
name: own-model
data: {history: data/elec2.csv.gz}
label: {column: class, task: binary}
features:
  numeric: [period, nswprice, nswdemand, vicprice, vicdemand, transfer]
model:
  custom:
    use: ../examples/own_model.py:Net
    options: {width: 32}
