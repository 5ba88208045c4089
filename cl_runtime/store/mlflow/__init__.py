"""The mirror of a ledger in MLflow, and the models that it logs."""
