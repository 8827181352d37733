"""Support for Hugging Face's accelerate: a trainer's `Accelerator`, and saving and loading sharded state."""
