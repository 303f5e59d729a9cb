"""As little gRPC as a client of etcd needs, and as light as the HTTP client that it is compared with."""

import asyncio
import struct

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_WIDE = 1 << 30


def message(*fields):
    """Protocol buffers: each field is its number, and a whole number or bytes."""
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for number, value in fields
    )


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _frame(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


class GrpcConnection(asyncio.Protocol):
    """One watch and one other call at a time. An answer is small enough to come in one frame."""

    @classmethod
    async def open(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def connection_made(self, transport):
        self.transport = transport
        self._received, self._stream, self._watch = b"", -1, None
        self._answers, self._events, self._table, self._blocks = {}, [], [], {}
        self._future = asyncio.get_running_loop().create_future
        windows = _frame(_SETTINGS, 0, 0, struct.pack(">HI", 4, _WIDE)) + _frame(
            _WINDOW, 0, 0, struct.pack(">I", _WIDE)
        )
        transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + windows)

    def call(self, method, request, flags=_END_STREAM):
        """A future of the answer."""
        self._stream += 2
        self.transport.write(
            _frame(_HEADERS, _END_HEADERS, self._stream, self._blocks.get(method) or self._headers(method))
            + _frame(_DATA, flags, self._stream, struct.pack(">BI", 0, len(request)) + request)
        )
        self._answers[self._stream] = answer = self._future()
        return answer

    def watch(self, request):
        self._watch = self._stream + 2
        return self.call(b"Watch/Watch", request, flags=0)

    async def event(self):
        if self._events:
            return self._events.pop(0)
        self._answers[self._watch] = answer = self._future()
        return await answer

    def _headers(self, method):
        """As any client does, it sends each header once and then only its number in the table."""
        block, known = b"\x83\x86", len(self._table)
        headers = [(b":path", b"/etcdserverpb." + method), (b":authority", b"bench")]
        headers += [(b"content-type", b"application/grpc"), (b"te", b"trailers")]
        for name, value in headers:
            if (name, value) in self._table:
                block += bytes([128 + 62 + self._table.index((name, value))])
            else:
                block += bytes([64, len(name)]) + name + bytes([len(value)]) + value
                self._table.insert(0, (name, value))
        self._blocks = {method: block} if len(self._table) == known else {}
        return block

    def data_received(self, data):
        data, at = self._received + data, 0
        while len(data) >= at + 9:
            size_and_kind, flags, stream = struct.unpack_from(">IBI", data, at)
            if len(data) < (end := at + 9 + (size_and_kind >> 8)):
                break
            self._read(size_and_kind & 255, flags, stream, data[at + 9 : end])
            at = end
        self._received = data[at:]

    def _read(self, kind, flags, stream, payload):
        if kind == _DATA and payload:
            if answer := self._answers.pop(stream, None):
                answer.set_result(payload[5:])
            else:
                self._events.append(payload[5:])
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            self.transport.write(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
        elif (kind == _RESET or (kind == _HEADERS and flags & _END_STREAM)) and stream in self._answers:
            self._answers.pop(stream).set_exception(ConnectionError(f"etcd refused the call: {payload!r}"))

    def close(self):
        self.transport.close()
