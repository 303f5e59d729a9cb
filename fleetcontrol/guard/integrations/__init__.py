"""Adapters that put a runtime's boundaries through a guard. Each needs its runtime, so none is imported here."""
