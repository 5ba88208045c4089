"""From parsed rows to model inputs: packing, live features, monitoring and the label join."""
