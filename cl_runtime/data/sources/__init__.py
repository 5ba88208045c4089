"""Sources: partitioned logs of records, read by spans of offsets."""
