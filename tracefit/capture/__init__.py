"""Capture: tracing a call of a module into one joint trace of forward and backward, and caching what is compiled."""
