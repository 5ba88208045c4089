"""Replay history in event time, without Ray."""
