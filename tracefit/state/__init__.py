"""The Python objects that a model can reach: found by one walk, which guards a trace and swaps tensors."""
