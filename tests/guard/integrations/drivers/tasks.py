import asyncio
from contextlib import suppress

from tests.guard.integrations.drivers import InProcess


class PlainTask(InProcess):
    def run(self, steps):
        self.guard.task("job").run(lambda task: [self.step(step) for step in steps])

    def step(self, step):
        while True:
            with suppress(ConnectionError), self.guard.action("write", step, tool="step"):
                return self.tool.run(step)


class AsyncTask(InProcess):
    on_stop = "cancelled"

    async def run(self, steps):
        async def work(task):
            return [await self.step(step) for step in steps]

        await self.guard.task("job").run_async(work)

    async def step(self, step):
        while True:
            with suppress(ConnectionError):
                async with self.guard.action("write", step, tool="step"):
                    return await self.call(step)

    def call(self, step):
        return self.tool.run_async(step)


class AsyncTaskWithAThread(AsyncTask):
    on_stop = "finishes"

    def call(self, step):
        return asyncio.to_thread(self.tool.run, step)


DRIVERS = [PlainTask, AsyncTask, AsyncTaskWithAThread]
