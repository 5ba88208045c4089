"""Many models at once: supervision, admission to workers, and segments."""
