"""Attached optimizers: where their tensors live, their step in pieces, and updates inside the backward pass."""
