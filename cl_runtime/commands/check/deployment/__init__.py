"""`check --cluster`: whether a cluster file would start, and would run a given model."""
