# No incremental updates: retrain from scratch whenever 10,000 rows have arrived.
#   python examples/make_flights.py configs/data/flights
#   cl-runtime backtest configs/stateless.yaml
#   cl-runtime run configs/stateless.yaml --until-idle
name: stateless
data:
  history: data/flights/history.parquet
  stream: data/flights/stream
  event_time: event_time
  label_time: label_time
label: {column: late, task: binary}
features:
  numeric: [distance, hour]
  categorical: [carrier, origin, dest, hour, weekday]
triggers: {volume: 10000}
retrain: {window: 30000}
