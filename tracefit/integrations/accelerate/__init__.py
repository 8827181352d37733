"""Hugging Face's accelerate."""
