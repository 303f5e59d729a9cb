"""A task that waits out a pause, and says what it had done if it is stopped: python plain_task.py"""

from fleetcontrol.guard import Guard


def send_invoices(task):
    for number in range(1, 4):
        with task.action("send", f"invoice {number}"):
            print(f"Sent invoice {number}.")
        task.keep(number)
    return "all sent"


with Guard() as guard:
    outcome = guard.task("invoices-2026-11").run(send_invoices)
    print(outcome.state, outcome.result, outcome.effects)
