"""The logic that all trainer integrations share: optimizers, reference models and checkpoints of a jitted model."""
