"""torch's `flex_attention`."""
