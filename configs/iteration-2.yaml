# The model of iteration-1.yaml with more features and a smaller network. The learner is migrated.
#   python examples/make_flights.py configs/data/flights
#   cl-runtime run configs/iteration-1.yaml --until-idle
#   cl-runtime run configs/iteration-2.yaml --until-idle
name: iteration
data:
  history: data/flights/history.parquet
  stream: data/flights/stream
  event_time: event_time
  label_time: label_time
label: {column: late, task: binary}
features:
  numeric: [distance, hour]
  categorical: [carrier, origin, dest, hour, weekday]
model: {hidden: [128, 32]}
