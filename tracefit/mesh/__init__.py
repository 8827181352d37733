"""The ranks: their handshake, their named axes, and how tensors are sharded across them."""
