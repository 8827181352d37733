"""Every workaround for a version of Thunder, torch or transformers, each with its reason."""

from tracefit.compat import startup, versions

versions.warn_if_untested()
startup.install()
