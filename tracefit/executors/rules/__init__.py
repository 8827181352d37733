"""The rules of ops: the memory and time that each takes, how it fuses, and how it is sharded.

An op carries its own `Rules`. The figures for GPUs are fitted to recordings of an H100, and those for CPUs follow
measurements of torch's kernels.
"""
