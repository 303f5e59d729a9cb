"""Adapters for runtimes. Each admits work only through `fleetcontrol.guard.adapter`, as a user's own would."""
