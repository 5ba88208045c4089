"""The label join."""
