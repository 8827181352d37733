"""What each op takes in bytes and in time, how it fuses, and how it splits. An op carries its own `Rules`.

The figures for GPUs are fitted to recordings of an H100, and those for CPUs follow measurements of torch's kernels.
"""
