"""Device code shared by training and inference: ranks, batches and prefetching."""
