"""Training inside the loops of other libraries. What reads their internals is in `compat`."""
