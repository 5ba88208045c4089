# Train every night, and in between when the loss rises or enough rows have drifted.
#   python examples/make_flights.py configs/data/flights
#   cl-runtime backtest configs/triggers.yaml
#   cl-runtime run configs/triggers.yaml --until-idle
name: triggers
data:
  history: data/flights/history.parquet
  stream: data/flights/stream
  event_time: event_time
  label_time: label_time
label: {column: late, task: binary}
features:
  numeric: [distance, hour]
  categorical: [carrier, origin, dest, hour, weekday]
triggers:
  schedule: "0 3 * * *"
  performance: true
  drift: true
  volume: 2%
  when: {any: [schedule, performance, {all: [drift, volume]}]}
  cooldown: 1h
  daily_cap: 4
