"""The ops that a trace calls at run time, each with its kernel and its rules."""
