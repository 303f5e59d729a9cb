"""The verdicts by name. `verdicts.verdict` decides which one a worker has."""

from django.db import models


class Verdict(models.TextChoices):
    """Worst first."""

    CONTRADICTED = "contradicted", "acted after the halt"
    OVERDUE = "overdue", "overdue"
    WAITING = "waiting", "no answer yet"
    DRAINING = "draining", "finishing work"
    CLAIMED = "claimed", "says it stopped"
    HELD = "held", "held at the gateway"
    ENDED = "ended", "seen to end"
    ATTESTED = "attested", "vouched for"
    FENCED = "fenced", "fenced"
    RUNNING = "running", "running"


UNACCOUNTED = (Verdict.CONTRADICTED, Verdict.OVERDUE, Verdict.WAITING, Verdict.DRAINING)
