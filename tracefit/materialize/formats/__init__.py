"""Checkpoint files: finding them, and locating their tensors without reading them."""
