"""Support for the models and the `Trainer` of Hugging Face's transformers."""
