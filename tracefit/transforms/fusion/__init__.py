"""Kernel fusion: which aten ops are grouped into a region, what is then cheap to recompute, and what compiles it."""
