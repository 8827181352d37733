"""Support for peft's adapters, such as LoRA, in sharded and meta-initialized models."""
