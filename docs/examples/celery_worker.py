"""From this folder, with CELERY_BROKER_URL set:

celery --app celery_worker worker
celery --app celery_worker call reply --args '["ticket 7"]'
"""

from celery import Celery

from fleetcontrol.guard.integrations.celery import GuardedWorkers

app = Celery()
workers = GuardedWorkers(app)


@app.task(name="reply")
def reply(ticket):
    draft = f"an answer to {ticket}"
    with workers.guard.action("send", ticket):  # Optional: a boundary inside the task.
        print(f"sent {draft}")
