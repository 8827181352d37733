"""Tensor parallelism: which weights to split, and what that makes of each op."""
