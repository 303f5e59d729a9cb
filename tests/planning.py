"""Which tests are slow, which run again on PostgreSQL, and how the tests are shared out between processes."""

import re

# What `make test` runs: the rules in process, and the main job on a real server with real workers.
_QUICK = re.compile(
    r"tests/(audit|destinations|encryption|epochs|escalation|scopes|sweep|workers)/"
    r"|tests/api/test_conventions|tests/front/test_pools|tests/demo/test_demo"
    r"|tests/board/test_(decisions|scope)|tests/fencing/test_(fences|policy|returning)|tests/reports/test_incident"
    r"|tests/guard/test_(action|handoffs|promises)|tests/verdicts/test_(evidence|verdicts|narrow_halts|resumes)"
    r"|tests/tripwires/test_tripping"
)
_DATABASE_FIXTURES = {"db", "transactional_db", "server", "shared_server", "either"}
# These take long, and what they prove does not depend on the database.
_SQLITE_ONLY = re.compile(
    r"^tests/(guard|gateway|cli|deploy)/|test_every_page|test_proxies|test_agreement|with_no_room_for_a_stop|tests/sweep/test_idle"
    r"|test_real_workers|tests/tripwires/test_for_real.py::(?!test_counts|test_a_report)"
    r"|test_access.py::(?!test_bad_input)"
    r"|::test_killing_serve_alone|test_real_installations.py::(?!test_a_crash|test_a_link_cut)|^tests/front/.*[-\[]drf\b"
)
# A package whose servers are slow to start stays in one process. Elsewhere, a module does.
_KEPT_TOGETHER = ("tests/fencing/backends", "tests/bad_input", "tests/gateway")
# Started first, so that none of them is left running alone at the end.
_LONGEST = (
    "tests/guard/integrations/test_conformance.py",
    "tests/fencing/backends",
    "tests/chaos",
    "tests/board/test_in_chromium.py",
    "tests/board/test_every_page.py",
    "tests/front/test_server.py",
    "tests/stack",
    "tests/verdicts/test_real_workers.py",
    "tests/bad_input",
    "tests/gateway",
    "tests/federation/test_real_installations.py",
    "tests/guard/test_real_fleet.py",
    "tests/guard/test_hosts.py",
    "tests/verdicts/test_agreement.py",
    "tests/board/test_access.py",
    "tests/api/test_access.py",
    "tests/deploy",
    "tests/test_live_upgrade.py",
    "tests/operations",
    "tests/logins/test_on_real_servers.py",
    "tests/demo",
    "tests/tripwires/test_for_real.py",
    "tests/drills/test_on_a_real_server.py",
    "tests/guard",
    "tests/front",
    "tests/verdicts",
    "tests/cli",
)


def depends_on_the_database(test):
    fixtures = set(test.fixturenames)
    return fixtures & _DATABASE_FIXTURES and "chromium" not in fixtures and not _SQLITE_ONLY.search(test.nodeid)


def is_slow(path):
    return not _QUICK.match(path)


def group_of(test):
    module = test.nodeid.partition("::")[0]
    return next(filter(module.startswith, _KEPT_TOGETHER), module)


def turn_of(test):
    return next((turn for turn, path in enumerate(_LONGEST) if test.nodeid.startswith(path)), len(_LONGEST))
