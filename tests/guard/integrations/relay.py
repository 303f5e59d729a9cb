"""A loopback cable between a worker and the server, which a test can cut."""

import re
import socket
import threading
from contextlib import suppress


class Relay:
    """`on_token` is told each new token with which the feed is read, and `overhear` all that passes, before it does."""

    def __init__(self, port, on_token=lambda token: None, overhear=lambda data: None):
        self._overhear = overhear
        self._port, self._on_token, self._tokens = port, on_token, set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self._whole = [], True
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._whole = False
        _hang_up(*self._sockets)

    def mend(self):
        self._whole = True

    def close(self):
        _hang_up(self._listener, *self._sockets)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    near.close()
                    continue
                self._sockets = [near, far, *(each for each in self._sockets if each.fileno() >= 0)]
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        with source:
            with suppress(OSError):
                while (data := source.recv(65536)) and self._whole:
                    found = re.search(rb"^GET /api/v1/feed.*Bearer (\S+)", data, re.DOTALL)
                    if found and found[1] not in self._tokens:
                        self._tokens.add(found[1])
                        self._on_token(found[1].decode())
                    self._overhear(data)
                    target.sendall(data)
            _hang_up(source, target)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
