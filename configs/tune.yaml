# Search training settings for a model that has a champion.
#   python examples/make_flights.py configs/data/flights
#   cl-runtime run configs/tune.yaml --until-idle
#   cl-runtime tune configs/tune.yaml
name: tuning
data:
  history: data/flights/history.parquet
  stream: data/flights/stream
  event_time: event_time
  label_time: label_time
label: {column: late, task: binary}
features:
  numeric: [distance, hour]
  categorical: [carrier, origin, dest, hour, weekday]
tune:
  rows: 20000
  trials: 8
  time: 5m
  concurrency: 1
  space:
    learning_rate: {low: 0.0005, high: 0.03}
    replay: [0.25, 1, 4]
