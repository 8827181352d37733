"""Weights that are stored in 4 or 8 bits: their formats, and the ops that dequantize them."""
