"""Throwaway real servers on loopback. Each is a context manager with a `url`."""
