"""Hugging Face's transformers: its models and its `Trainer`."""
