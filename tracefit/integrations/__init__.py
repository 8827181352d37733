"""Support for other libraries, each in its own place. None is imported before the user's program has done so.

The modules that `capture` or `materialize` read know only their library. Those for trainers stand on the `runtime`.
"""
