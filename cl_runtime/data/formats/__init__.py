"""Readers of CSV, JSON Lines, Parquet and WebDataset files."""
