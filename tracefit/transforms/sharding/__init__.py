"""The passes of `FSDP` (ZeRO-3): gathering sharded weights, and reducing their gradients."""
