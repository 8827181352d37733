"""Tensor parallelism: which weights to shard, and how each op then runs on a rank's features."""
