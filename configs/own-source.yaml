# A source of your own: the table `events` of a SQLite file, with the columns a, b and y.
# The file's path is relative to the working directory.
#   python examples/make_events.py configs/data/events.db
#   cl-runtime run configs/own-source.yaml --until-idle
name: own-source
data:
  stream: sqlite://configs/data/events.db
  sources:
    sqlite: ../examples/sqlite_source.py:SqliteSource
label: {column: y, task: binary}
features:
  numeric: [a, b]
