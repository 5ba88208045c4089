"""Garbage collection, and the rules for what it retains."""
