"""The models in a replica: version loading, request batching and prediction."""
