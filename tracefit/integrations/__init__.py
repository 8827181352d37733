"""Support for other libraries, one module or package for each.

None is imported before the user's program imports it.

The modules that `capture` or `materialize` use know only their own library. The modules for trainers depend on
`runtime`.
"""
