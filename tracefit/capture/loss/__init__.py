"""`ChunkedLoss`: while a call is traced, a loss or a reduction of logits becomes an op on the head's own inputs.

A head is the projection from hidden states to the vocabulary. `terms` follows what is computed from each matmul,
`chunker` decides which matmuls are heads, and `heads` emits the op. Autograd then derives the backward pass around that
op, and the logits are left as dead code.
"""
