"""The implementations of the commands, shared by the CLI and the Python API."""
