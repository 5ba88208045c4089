"""The built-in models for tables and text, and their components."""
