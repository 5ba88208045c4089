"""The Ray Data read task that turns round plans into training data."""
