"""The passes that save memory: activation checkpointing, offloading, buffer reuse, and updates during backward."""
