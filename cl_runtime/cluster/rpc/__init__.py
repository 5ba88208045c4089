"""Requests and replies between the controller and long-running Ray tasks."""
