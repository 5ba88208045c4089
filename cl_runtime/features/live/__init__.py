"""Live features: point-in-time decayed aggregates, and the online forecast."""
