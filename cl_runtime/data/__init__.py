"""Data sources, file formats and parsing: from raw records to cleaned rows."""
