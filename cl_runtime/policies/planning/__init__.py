"""When a round starts, and which rows and settings it gets."""
