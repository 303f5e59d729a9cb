"""The entries of the side bar. A new page adds one line here."""

from dataclasses import dataclass

from django.http import HttpRequest
from django.urls import reverse

from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import ROOT


@dataclass(frozen=True)
class Entry:
    """Shown to those who may do `act` somewhere, or on the root. It is current on its page and those below it."""

    section: str
    label: str
    route: str
    icon: str
    act: Act | None = Act.READ
    on_root: bool = False

    def is_for(self, authority: Authority) -> bool:
        if self.act is None:
            return True
        return authority.may(self.act, ROOT) if self.on_root else bool(authority.tops(self.act))


ENTRIES = [
    Entry("Fleet", "Overview", "board:overview", "tree", act=None),
    Entry("Fleet", "Epochs", "board:epochs", "history"),
    Entry("Fleet", "History", "board:history", "ledger"),
    Entry("Fleet", "Schedules", "board:schedules", "waiting"),
    Entry("Fleet", "Channels", "board:channels", "bell"),
    Entry("Fleet", "Upstreams", "board:upstreams", "link"),
    Entry("Manage", "Scopes", "board:scopes", "folder", Act.ADMINISTER),
    Entry("Manage", "People", "board:people", "person", Act.ADMINISTER, on_root=True),
    Entry("Manage", "Roles", "board:roles", "shield", Act.ADMINISTER),
    Entry("Manage", "Tokens", "board:tokens", "key", Act.ADMINISTER),
    Entry("Manage", "Credentials", "board:credentials", "fenced", Act.ADMINISTER),
    Entry("Help", "API reference", "board:reference", "code", act=None),
]


def entries_for(request: HttpRequest, authority: Authority) -> list[dict[str, object]]:
    links = [(entry, reverse(entry.route)) for entry in ENTRIES if entry.is_for(authority)]
    return [
        {**vars(entry), "url": url, "current": request.path == url or request.path.startswith(f"{url}/")}
        for entry, url in links
    ]
