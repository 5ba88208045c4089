"""Durable storage: the ledger, checkpoints, ingested rows and the MLflow mirror."""
