"""Support for Hugging Face's accelerate: a trainer's or a script's `Accelerator`, and saving sharded state."""
