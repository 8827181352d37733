"""The chunked loss: an output head and a function of each row of its logits, run a few rows at a time.

`chunks` has the op and its loop, and `formula` the function. `cross_entropy` is the formula whose gradient is known.
"""
