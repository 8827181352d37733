"""Calls that run eagerly, each as one op of the trace."""
