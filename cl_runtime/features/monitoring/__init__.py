"""Detection of feature drift and of label anomalies."""
