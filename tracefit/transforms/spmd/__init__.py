"""The one SPMD partitioner, which rewrites a trace's ops to run on a shard of their tensors.

- `placement` says how a tensor is divided.
- `strategy` reads an op's sharding rule: if one of its tensors is sharded, how must the others be?
- `partitioner` rewrites each op by its strategy, and reshards the operands that do not lie as it needs them.
- `distributed` is that partitioner for a group of ranks, where resharding is a collective.

Its clients say where sharding starts, and choose among strategies: `tensor_parallel` shards weights,
`context_parallel` the sequence, and `tiles` the rows of a loop. Another axis, such as one of experts, is one more
subclass of `DistributedPartitioner`.
"""
