"""Clients that show what the SDKs hide."""

import json
import socket
import time

from tests.valve.pacer.scripted_upstream import PATIENCE
from tests.valve.pacer.streams import parse_reply

CHAT = "/v1/chat/completions"
STREAM = {"stream": True}


def request_bytes(path=CHAT, body=None, method="POST", headers=(), version="1.1"):
    data = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
    fields = {"Host": "x", "Connection": "close", "Content-Length": len(data), **dict(headers)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
    return f"{method} {path} HTTP/{version}\r\n{lines}\r\n".encode() + data


def connect(pacer, data=b""):
    connection = socket.create_connection(("127.0.0.1", pacer.port), timeout=PATIENCE)
    connection.sendall(data)
    return connection


def read_to_end(connection):
    with connection:
        return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def read_until(connection, wanted):
    data = b""
    while wanted not in data:
        piece = connection.recv(1 << 16)
        assert piece, f"closed before {wanted!r}"
        data += piece
    return data


def ask(pacer, path=CHAT, body=None, method="POST", **options):
    """The parsed reply, with its size on the wire as `.size`."""
    data = read_to_end(connect(pacer, request_bytes(path, body, method, **options)))
    reply = parse_reply(data, method, closes=True)
    reply.size = len(data)
    return reply


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
