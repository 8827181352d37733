"""What a trace calls at run time."""
