"""Fetch a page through your gateway: python httpx_client.py https://gateway.example.com"""

import sys

import httpx

from fleetcontrol.guard import Guard
from fleetcontrol.guard.integrations.httpx import GuardedTransport

gateway = sys.argv[1]
with Guard() as guard, httpx.Client(transport=GuardedTransport(guard, gateway=gateway, wait=True)) as client:
    print(client.get(gateway).status_code)
