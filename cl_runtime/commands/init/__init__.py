"""`init`: infer a config from a sample of the data."""
