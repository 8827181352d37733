"""peft's adapters."""
