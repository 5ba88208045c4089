"""The PyTorch learner: batches, optimizer steps, replay and weight averaging."""
