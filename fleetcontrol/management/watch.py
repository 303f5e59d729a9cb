"""`watch kubernetes`: an observer that reports the workers whose containers have terminated."""

import logging
import os
import signal
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path

from fleetcontrol.cli import Failure
from fleetcontrol.cli.remote import Remote
from fleetcontrol.fencing.backends import BackendError
from fleetcontrol.guard.settings import setting
from fleetcontrol.guard.state_folder import StateFolder

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_SETTINGS = """settings, from the environment:
  FLEETCONTROL_URL, FLEETCONTROL_TOKEN  the server, and a token of kind observer
  FLEETCONTROL_CLUSTER                  kubernetes://:TOKEN@host:6443?ca=PATH; by default, the cluster that it runs in
  FLEETCONTROL_STATE_DIR                where it remembers how far it has read
Each worker needs FLEETCONTROL_POD_UID. docs/endings.md has the rest."""


def main(command: str, arguments: list[str]) -> int:
    parser = ArgumentParser(
        f"fleetcontrol {command}",
        description="Report each worker whose container the cluster says has terminated.",
        epilog=_SETTINGS,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("platform", choices=["kubernetes"], type=str.lower)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-n", "--namespace", type=lambda typed: typed.strip().lower(), help="by default, its own")
    where.add_argument("-A", "--all-namespaces", action="store_true")
    options = parser.parse_args(arguments)
    try:
        from fleetcontrol.fencing.backends.kubernetes_api import cluster_at
        from fleetcontrol.management.watch_kubernetes import Watcher
    except ModuleNotFoundError as error:
        raise Failure(f"This needs {error.name}. Install fleetcontrol with its extra [kubernetes].") from None
    remote = Remote(token_hint="a token of kind observer")
    try:
        cluster = cluster_at(setting("CLUSTER") or _own_cluster())
    except (BackendError, OSError) as error:
        raise Failure(f"Check FLEETCONTROL_CLUSTER. {error}") from None
    namespace = "" if options.all_namespaces else options.namespace or _own_namespace()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("fleetcontrol").setLevel(logging.INFO)
    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    folder = StateFolder(Path(path).expanduser()) if (path := setting("STATE_DIR")) else None
    Watcher(cluster, namespace, remote, folder).run()


def _own_cluster() -> str:
    if not os.environ.get("KUBERNETES_SERVICE_HOST"):
        raise Failure("Outside a cluster, set FLEETCONTROL_CLUSTER to kubernetes://:TOKEN@host:6443?ca=PATH")
    return f"kubernetes://kubernetes.default.svc?token_file={_ACCOUNT}/token&ca={_ACCOUNT}/ca.crt"


def _own_namespace() -> str:
    try:
        return (_ACCOUNT / "namespace").read_text().strip()
    except OSError:
        raise Failure("Name the workers' namespace with --namespace, or pass --all-namespaces.") from None
