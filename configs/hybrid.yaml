# Continuous updates, and every two weeks a retrain from scratch that competes with them.
#   python examples/make_flights.py configs/data/flights
#   cl-runtime backtest configs/hybrid.yaml
#   cl-runtime run configs/hybrid.yaml --until-idle
name: hybrid
data:
  history: data/flights/history.parquet
  stream: data/flights/stream
  event_time: event_time
  label_time: label_time
label: {column: late, task: binary}
features:
  numeric: [distance, hour]
  categorical: [carrier, origin, dest, hour, weekday]
retrain: {window: 30000, schedule: 2w}
