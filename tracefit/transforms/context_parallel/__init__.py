"""Context parallelism: each rank computes one shard of the sequence."""
