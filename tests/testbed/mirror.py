"""Serves one HTTP connection on standard input and output: GETs of Debian's archive, and nothing else.

QEMU starts this for each connection that a testbed VM makes to 10.0.2.100:80. Usage: mirror.py MIRROR_URL
"""

import re
import shutil
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

ARCHIVE_PATH = re.compile(r"/debian(-security)?/(dists|pool)(/\w[\w.+~:-]*)+")


class Mirror(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, upstream: str) -> None:
        self.upstream, self.rfile, self.wfile = upstream, sys.stdin.buffer, sys.stdout.buffer

    def log_message(self, *_: object) -> None:
        """Standard error is the connection too."""

    def do_GET(self) -> None:
        if not ARCHIVE_PATH.fullmatch(unquote(self.path)):
            self.send_error(403, "A testbed VM may fetch only from Debian's archive")
            return
        try:
            response = urllib.request.urlopen(self.upstream + self.path, timeout=120)
        except OSError as error:
            self.send_error(error.code if isinstance(error, urllib.error.HTTPError) else 502)
            return
        with response:
            self.send_response(200)
            length = response.headers["Content-Length"]
            self.send_header(*(("Content-Length", length) if length else ("Connection", "close")))
            self.end_headers()
            shutil.copyfileobj(response, self.wfile)


if __name__ == "__main__":
    with suppress(ConnectionError):
        Mirror(sys.argv[1]).handle()
