"""Memory: what is saved for the backward pass, and what is made again."""
