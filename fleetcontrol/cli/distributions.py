"""What is installed: `fleetcontrol`, or `fleetcontrol-guard`, which has the same files for `cli` and `guard` alone."""

from contextlib import suppress
from importlib.util import find_spec

NO_SERVER = (
    "This needs the server, which fleetcontrol-guard leaves out. Install the whole of fleetcontrol in an environment "
    "of its own, with `pip install .` in a clone, or from its wheel or git URL."
)


def has_server() -> bool:
    """Whether the server's half of fleetcontrol is installed. A worker may have Django of its own."""
    return find_spec("fleetcontrol.settings") is not None


def describe_version() -> str:
    from importlib.metadata import PackageNotFoundError, version  # Slow, for a hook that runs at each tool call.

    versions = {}
    for name in ("fleetcontrol", "fleetcontrol-guard"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    if len(set(versions.values())) > 1:
        both = " and ".join(f"{name} {number}" for name, number in versions.items())
        return f"{both} have overwritten each other's files. Uninstall both, then install one."
    return next(iter(versions.values()), "not installed")
