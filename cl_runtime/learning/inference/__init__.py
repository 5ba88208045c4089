"""Prediction and scoring with saved versions."""
