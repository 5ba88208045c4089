"""Blob storage in a directory or on S3, with the log, codec and read cache built on it."""
