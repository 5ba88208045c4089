"""The sections of a model's config file."""
