"""A new learner's config and weights, from a checkpoint or another model."""
