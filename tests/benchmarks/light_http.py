"""As little HTTP/1.1 as a worker needs, so that thousands of clients leave the machine to the server."""

import asyncio


class HttpConnection(asyncio.Protocol):
    @classmethod
    async def open(cls, port, *, tls=None, prefix=b""):
        _, opened = await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port, ssl=tls)
        opened.prefix = prefix
        return opened

    def connection_made(self, transport):
        self.transport, self._received, self._answer = transport, b"", None
        self._future = asyncio.get_running_loop().create_future

    def call(self, line, token, body=b"", headers=b""):
        """A future of the status and the body."""
        self._answer = self._future()
        if self.transport.is_closing():
            raise ConnectionResetError
        if self.prefix:
            line = line.replace(b" ", b" " + self.prefix, 1)
        self.transport.write(
            b"%b HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer %b\r\n%bContent-Length: %d\r\n\r\n%b"
            % (line, token, headers, len(body), body)
        )
        return self._answer

    def data_received(self, data):
        self._received += data
        head, whole, body = self._received.partition(b"\r\n\r\n")
        if length := head.lower().partition(b"content-length: ")[2].partition(b"\r")[0]:
            whole = whole and len(body) >= int(length)
        if whole and not self._answer.done():
            self._received, self.head = b"", head
            self._answer.set_result((int(head[9:12]), body))

    def connection_lost(self, error):
        if self._answer and not self._answer.done():
            self._answer.set_exception(ConnectionResetError())

    def close(self):
        self.transport.close()
