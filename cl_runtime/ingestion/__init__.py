"""The stage between raw rows and training: label join, label monitoring and live features."""
