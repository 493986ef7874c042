"""Runs in a sandbox, with only the standard library: the servers that test_gateway.py reaches."""

import base64
import hashlib
import json
import socket
import ssl
import struct
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BLOCK = bytes(range(256)) * 256
state = {"flooded": 0, "hung_up": 0, "last_words": ""}
go_on = threading.Semaphore(0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def start(self, status=200, *headers):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()

    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.start(status, ("Content-Length", len(body)), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"))
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def body(self):
        if "Transfer-Encoding" not in self.headers:
            yield self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size + 2)[:-2]
        self.rfile.readline()

    def describe(self):
        digest = hashlib.md5(b"".join(self.body())).hexdigest()
        self.answer({"method": self.command, "target": self.path, "headers": self.headers.items(), "md5": digest})

    def on_state(self):
        self.answer(state)

    def on_go(self):
        go_on.release()
        self.answer(None)

    def on_events(self):
        self.start(200, ("Content-Type", "text/event-stream"), ("Transfer-Encoding", "chunked"))
        self.chunk(b"data: first\n\n")
        go_on.acquire()
        self.chunk(b"data: second\n\n")
        self.chunk(b"")

    def on_echo(self):
        self.start(200, ("Transfer-Encoding", "chunked"))
        for data in self.body():
            self.chunk(data)
        self.chunk(b"")

    def on_hold(self):
        """Its body would end with the connection, so only the gateway can tell a client that it was cut."""
        self.start(200, ("Connection", "close"))
        self.wfile.write(b"held\n")
        with suppress(OSError):
            self.rfile.read(1)
        state["hung_up"] += 1

    def on_flood(self):
        self.start(200, ("Connection", "close"))
        state["flooded"] = 0
        with suppress(OSError):
            while True:
                self.wfile.write(BLOCK)
                state["flooded"] += len(BLOCK)

    def on_deaf(self):
        go_on.acquire()

    def on_refuse(self):
        self.answer("too large", 413)

    def on_unchanged(self):
        self.start(304, ("Content-Length", 10))

    def on_short(self):
        self.start(200, ("Content-Length", 10))
        self.wfile.write(b"short")

    def on_silent(self):
        pass

    def on_garbage(self):
        self.wfile.write(b"SSH-2.0-OpenSSH\r\n\r\n")

    def on_status(self):
        self.wfile.write(b"HTTP/1.1 999 Odd\r\nContent-Length: 0\r\n\r\n")

    def on_socket(self):
        """Greets, and then echoes frames (RFC 6455). A client's frames are masked, and a server's are not."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        headers = {"Upgrade": "websocket", "Connection": "Upgrade"}
        headers["Sec-WebSocket-Accept"] = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        if offered := self.headers["Sec-WebSocket-Protocol"]:
            headers["Sec-WebSocket-Protocol"] = offered.split(",")[-1].strip()
        self.start(101, *headers.items())
        self.wfile.write(b"\x81\x05hello")
        while len(head := self.rfile.read(2)) == 2:
            size = head[1] & 127
            extra = self.rfile.read({126: 2, 127: 8}.get(size, 0))
            size = int.from_bytes(extra, "big") if extra else size
            mask = (self.rfile.read(4) * (size // 4 + 1))[:size]
            data = (int.from_bytes(self.rfile.read(size), "big") ^ int.from_bytes(mask, "big")).to_bytes(size, "big")
            if data.startswith(b"last:"):
                state["last_words"] = data.decode()
            self.wfile.write(struct.pack("BB", head[0], head[1] & 127) + extra + data)
            if head[0] & 15 == 8:
                break

    def route(self):
        with suppress(OSError):
            getattr(self, f"on_{self.path[1:]}", self.describe)()
        self.close_connection = True

    do_GET = do_HEAD = do_POST = do_PUT = do_OPTIONS = route


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self):
        """Its parent would look the host's name up."""
        self.socket.bind(self.server_address)


class Server6(Server):
    address_family = socket.AF_INET6


if __name__ == "__main__":
    servers = [
        Server(("", 8000), Handler),
        Server(("127.0.0.1", 8001), Handler),
        Server6(("::1", 8002), Handler),
        Server(("127.0.0.1", 49999), Handler),
        Server(("", 8443), Handler),
    ]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.pem")
    servers[-1].socket = context.wrap_socket(servers[-1].socket, server_side=True)
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(None,)).start()
    print("ready", flush=True)
