"""The model, learner and predictor interfaces, and their PyTorch implementation."""
