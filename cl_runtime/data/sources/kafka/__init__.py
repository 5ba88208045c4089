"""Kafka as a source: committed records only, by exact offsets."""
