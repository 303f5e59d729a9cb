"""`python -m fleetcontrol`."""

from fleetcontrol.cli import main

if __name__ == "__main__":
    main()
