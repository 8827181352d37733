"""The pass that takes square masks and matrices of scores out of a trace, and the proofs that it needs."""
