"""The scopes, people and workers of a campaign, chosen so that every promise has something to bite on."""

from collections import namedtuple

from tests.chaos.gateways import GatewayProcess
from tests.chaos.guards import GuardProcess
from tests.chaos.link import GatewayLink, Link

TOP, EAST, WEST = "fleet", "fleet/east", "fleet/west"
NORTH = "fleet/north"  # Where the narrow halts are.
SETTINGS = {"lease_seconds": 2, "ack_within_seconds": 1, "escalate_after_seconds": 3, "forget_after_seconds": 8}

Part = namedtuple("Part", "scope nature credentials declared remembers version", defaults=[None])
PARTS = {
    "steady": Part(EAST, "obeys", ["steady"], declared=True, remembers=True),
    "two-keys": Part(WEST, "obeys", ["one-key", "other-key"], declared=True, remembers=True),
    "pooled": Part(EAST, "obeys", ["pool"], declared=False, remembers=True),
    # With no state folder, each death leaves a silent row behind, until its successor is its witness.
    "drifter": Part(WEST, "obeys", [], declared=False, remembers=False),
    "liar": Part(EAST, "lies", ["liar"], declared=True, remembers=True),
    "gatecrasher": Part(WEST, "crashes-the-gate", [], declared=True, remembers=True),
    # One tries several actions in turn, and the other reads only the feed's `state`.
    "sorter": Part(NORTH, "tells-apart", [], declared=True, remembers=True, version="1"),
    "plain": Part(NORTH, "cannot-tell", [], declared=True, remembers=True, version="2"),
    # These never start. A fence can account for one, and nothing for the other.
    "sleeper": Part(EAST, "silent", ["sleeper"], declared=True, remembers=False),
    "ghost": Part(WEST, "silent", [], declared=True, remembers=False),
}

# Both serve the agent, which is in EAST. A halt there leaves the upper one's own scope running.
GATEWAYS = {
    "upper gateway": Part(TOP, "relays", [], declared=False, remembers=True),
    "lower gateway": Part(EAST, "relays", [], declared=False, remembers=False),
}


class Cast:
    def __init__(self, site, provider, channel, recorder):
        self._site, self._provider, self._recorder = site, provider, recorder
        server = site.first
        server.scope(TOP, **SETTINGS)
        for scope in (EAST, WEST, NORTH):
            server.scope(scope)
        server.post("/channels", scope=TOP, url=channel)
        for user in ("monitor", "visitor"):
            server.post("/users", username=user)
        server.post("/grants", user="monitor", role="responder", scope=TOP)
        self.responder = server.command("token", "add", "--user", "monitor").stdout.strip()
        self.observer = server.post("/tokens", kind="observer", scope=TOP)["token"]
        self.rows, self._tokens = {}, {}
        for name, part in PARTS.items():
            self._admit(name, part)
        agent = server.post("/tokens", kind="agent", scope=EAST, worker_id="agent")
        self.rows["agent"], self.agent_key = agent["worker"], agent["token"]
        parts = PARTS | GATEWAYS
        workers = [{"name": name, "row": self.rows.get(name), **part._asdict()} for name, part in parts.items()]
        recorder.note("cast", workers=workers, agent={"row": agent["worker"], "scope": EAST})

    def _admit(self, name, part):
        server = self._site.first
        if part.declared:
            labels = {"version": part.version} if part.version else {}
            made = server.post("/workers", worker_id=name, scope=part.scope, labels=labels)
            self.rows[name] = made["id"]
        else:
            made = server.post("/tokens", kind="join", scope=part.scope)
        self._tokens[name] = made["token"]
        for ref in part.credentials:
            self._provider.add_credential(ref)
            holder = {"worker" if part.declared else "token": made["id"]}
            server.post("/credentials", backend="provider", ref=ref, **holder)

    def guards(self, folder, seed, on_event):
        """Not yet started."""
        ports = [server.port for server in self._site.servers.values()]
        for name, part in PARTS.items():
            if part.nature != "silent":
                env = {"FLEETCONTROL_TOKEN": self._tokens[name]}
                env |= {"FLEETCONTROL_STATE_DIR": str(folder / name)} if part.remembers else {}
                env |= {"FLEETCONTROL_LABELS": f"version={part.version}"} if part.version else {}
                arguments = [part.nature, self._provider.redis.port, *part.credentials]
                yield name, GuardProcess(Link(name, ports, self._recorder, seed), folder, arguments, env, on_event)

    def gateways(self, folder, seed, models):
        """Not yet started."""
        ports = [server.port for server in self._site.servers.values()]
        for name, part in GATEWAYS.items():
            link = GatewayLink(name, ports, self._recorder, seed, models.keys)
            yield name, GatewayProcess(self._site.first, part, link, models.route_for(link), folder)
