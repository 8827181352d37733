"""The ranks: their handshake, their named axes, and how tensors lie across them."""
