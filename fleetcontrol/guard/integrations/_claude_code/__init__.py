"""The Claude Code hook. Each call is a short process, so a worker beside Claude Code holds the guard for them all."""
