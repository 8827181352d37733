"""What each op takes in bytes and in time, and how it fuses. An op carries its own `Rules`.

The figures for GPUs are fitted to recordings of an H100, and those for CPUs follow measurements of torch's kernels.
"""
