"""E-mail to the owners of a scope that has no channel."""

from django.conf import settings
from django.core.mail import EmailMessage

from fleetcontrol.outbox.errands import Failed
from fleetcontrol.outbox.models import Delivery


def send_mail(delivery: Delivery) -> None:
    if not settings.EMAIL_URL:
        raise Failed("FLEETCONTROL_EMAIL_URL is not set for the process that sends.")
    headers = {"Message-ID": f"<{delivery.message_id}@fleetcontrol>", "Auto-Submitted": "auto-generated"}
    try:
        EmailMessage(delivery.title, delivery.body, to=[delivery.address], headers=headers).send()
    except OSError as error:
        raise Failed(f"The mail server did not take it ({type(error).__name__}).") from None
