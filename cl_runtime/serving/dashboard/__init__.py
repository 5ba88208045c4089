"""The dashboard at `/`. The browser renders it from JSON that is read from the store."""
