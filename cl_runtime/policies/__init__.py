"""Decisions as pure functions of state. No module here imports Ray or reads a clock."""
