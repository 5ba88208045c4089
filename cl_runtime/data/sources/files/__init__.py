"""The source for local files and S3 objects."""
