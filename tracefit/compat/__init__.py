"""Workarounds for bugs and missing public interfaces in Thunder and torch.

Each module names the one it covers.

Importing this package warns about untested versions of torch and transformers, and installs the import hook that
Thunder needs on current torch.
"""

from tracefit.compat import startup, versions

versions.warn_if_untested()
startup.install()
