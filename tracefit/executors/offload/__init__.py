"""Moving tensors off the device and back: the ops, the host tier and the disk tier."""
