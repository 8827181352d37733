"""Sharding: where parameters live, and the collectives that a trace needs for it."""
