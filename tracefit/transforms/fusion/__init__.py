"""Running several aten ops as one: which are grouped, what that makes cheap to recompute, and who compiles them."""
