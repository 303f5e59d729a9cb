#!/usr/bin/env python3
"""The `fleetcontrol` command, for a checkout."""

from fleetcontrol.cli import main

if __name__ == "__main__":
    main()
