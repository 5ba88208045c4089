"""The demo: train, serve and promote on real flight data."""
