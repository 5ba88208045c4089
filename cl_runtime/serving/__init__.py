"""The Ray Serve replica and its HTTP API."""
