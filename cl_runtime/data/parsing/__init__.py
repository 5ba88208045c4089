"""Conversion of raw values and columns to typed ones."""
