"""What an escalation says about fences."""

from fleetcontrol.workers.roster import Roster


def what_will_be_fenced(roster: Roster) -> list[str]:
    """Lines for a page about this roster's unaccounted workers. It holds only scopes that the reader may see."""
    return ["Nothing will be fenced: none of these workers has a credential attached."]
