"""From a module and its arguments to one joint Thunder trace, and the cache of compiled traces."""
