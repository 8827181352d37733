"""From a joint trace, a budget and a device to a `Plan`."""
