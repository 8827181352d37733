"""Giving runs of aten ops to the executors that `thunder.jit` was asked for."""
