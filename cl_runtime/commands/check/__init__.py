"""`check`: validate a config against its data, services and cluster."""
