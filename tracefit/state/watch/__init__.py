"""Observing what Python code reads during a capture. Python has few hooks for that, so these modules mostly patch."""
