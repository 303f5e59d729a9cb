"""The fault of restoring a backup that has grown old."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.chaos.ledger import query, read_ledger
from tests.chaos.sites import Server


@contextmanager
def restored(stage):
    """The backup is taken on entering, while all goes on. On leaving, all is killed and the backup put in its place."""
    site, file = stage.site, stage.folder / "backup"
    with stage.hold("postgresql"):
        began = time.monotonic()
        _run(site, "backup", file)
        backup = {"began": began, "at": time.monotonic()}
    yield
    with ExitStack() as held:
        for name in (*site.servers, *site.celery, *site.cables, "postgresql", "provider"):
            held.enter_context(stage.hold(name))
        began = time.monotonic()
        for each in (site.servers | site.celery).values():
            each.kill()
        stage.recorder.note("ledger", backup=backup, **read_ledger(site.first.env))
        stage.search_the_site()
        _run(site, "restore", "--replace", file)
        file.unlink()
        # The backup knows of no fence that was applied after it, and so would never lift one.
        for (ref,) in query(site.first.env, "SELECT ref FROM fleetcontrol_target WHERE prior IS NULL")[0]:
            stage.provider.switch_on(ref)
        stage.watcher.start_over()
        for each in site.celery.values():
            each.start()
        with ThreadPoolExecutor() as pool:
            list(pool.map(Server.revive, site.servers.values()))
        stage.recorder.note("outage", began=began, target="everything")


def _run(site, *arguments):
    ended = site.first.command(*arguments, timeout=600)
    assert ended.returncode == 0, f"{arguments[0]} failed: {ended.stderr}"
