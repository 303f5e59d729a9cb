import asyncio
import time


async def until(condition):
    """As `eventually`, for what another task makes true."""
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r}"
        await asyncio.sleep(0.005)
    return value
