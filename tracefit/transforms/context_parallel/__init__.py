"""Context parallelism: each rank computes a stretch of the sequence."""
