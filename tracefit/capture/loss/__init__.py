"""`ChunkedLoss`: while a call is traced, a loss or a reduction of logits becomes an op on the head's own inputs.

`terms` follows what is computed from each matmul, `chunker` decides which of those are heads, and `heads` emits the op.
Autograd then derives the backward pass around that op, and the logits are left as dead code.
"""
