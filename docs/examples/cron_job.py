"""A job for cron, or the body of a serverless function. It does nothing while its fleet is halted."""

import os
import sys

from fleetcontrol.guard import Halted
from fleetcontrol.guard.integrations.jobs import JobGuard

try:
    with JobGuard() as guard:
        for customer in ("north", "south"):
            with guard.action("send", f"invoice for {customer}"):
                print(f"sent the invoice for {customer}")
except Halted as refusal:
    print(refusal, file=sys.stderr)
    sys.exit(os.EX_TEMPFAIL)
