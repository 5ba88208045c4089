# A first model, which iteration-2.yaml then changes.
#   python examples/make_flights.py configs/data/flights
#   cl-runtime run configs/iteration-1.yaml --until-idle
name: iteration
data:
  history: data/flights/history.parquet
  stream: data/flights/stream
  event_time: event_time
  label_time: label_time
label: {column: late, task: binary}
features:
  numeric: [distance]
  categorical: [carrier, origin]
