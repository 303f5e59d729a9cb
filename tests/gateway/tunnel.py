"""A forward proxy that takes each CONNECT to one port of this machine, whatever host it names."""

import select
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

from tests.gateway.process import read_until


class Tunnel(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, far_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.far_port, self.heads = self.server_address[1], far_port, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseRequestHandler):
    def handle(self):
        near = self.request
        self.server.heads.append(read_until(near, b"\r\n\r\n").decode())
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.far_port)) as far:
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                (far if source is near else near).sendall(data)
