"""Incremental checkpoints, and the export of one version to a directory."""
