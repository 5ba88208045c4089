"""Config files: their schema, validation and loading."""
