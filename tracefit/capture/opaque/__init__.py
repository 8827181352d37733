"""Opaque calls: code that runs eagerly as one op of the trace, where `torch.compile` would have a graph break."""
