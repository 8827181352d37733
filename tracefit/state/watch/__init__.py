"""Seeing what Python code reads while it is captured. Python has hooks for little of that, so these patch."""
