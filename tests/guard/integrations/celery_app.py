"""The tasks of the Celery tests."""

from celery import Celery, Task

from fleetcontrol.guard.integrations.celery import GuardedWorkers
from tests.guard.integrations.tool import Tool

app = Celery()
workers = GuardedWorkers(app)


class OwnBase(Task):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


@app.task(name="step", base=OwnBase, autoretry_for=(ConnectionError,), default_retry_delay=0)
def step(folder, name, *later):
    Tool(folder).run(name)
    if later:
        step.delay(folder, *later)


@app.task(name="nested")
def nested(folder):
    step(folder, "outer")
    step(folder, "inner")
