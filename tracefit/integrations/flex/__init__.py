"""Support for torch's `flex_attention`, in real runs and in dry runs."""
