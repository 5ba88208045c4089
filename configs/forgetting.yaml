# More replay than usual, and distillation from the champion. Put elec2.csv.gz into configs/data/.
#   cl-runtime backtest configs/forgetting.yaml
name: forgetting
data: {history: data/elec2.csv.gz}
label: {column: class, task: binary}
features:
  numeric: [period, nswprice, nswdemand, vicprice, vicdemand, transfer]
  categorical: [day]
training:
  replay: 1
  replay_rows: 32768
  distill: 0.5
