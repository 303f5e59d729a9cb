from email import message_from_bytes, policy

from aiosmtpd.controller import Controller

from tests.needs import free_port


class Mailbox:
    """An SMTP server that keeps what it is sent."""

    def __init__(self):
        self.port = free_port()
        self.url = f"smtp://127.0.0.1:{self.port}"
        self._messages = []
        self._server = Controller(self, hostname="127.0.0.1", port=self.port, ready_timeout=60)

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop()

    def to(self, address, subject=""):
        return [each for to, each in self._messages if address in to and each["subject"].startswith(subject)]

    async def handle_DATA(self, server, session, envelope):
        self._messages.append((envelope.rcpt_tos, message_from_bytes(envelope.content, policy=policy.default)))
        return "250 OK"
