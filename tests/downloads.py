"""Stand-ins for published files, served on loopback."""

import dataclasses
import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from toolkit.checkpoint.published import PUBLISHED


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.downloads += 1
        self.send_response(200)
        self.send_header("Content-Length", len(self.server.content))
        self.end_headers()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(name, content):
    """Make `name` stand for `content`, under the same file name and kind of checksum."""
    file = PUBLISHED[name]
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    checksums = {"git": blob, "sha256": hashlib.sha256(content).hexdigest()}
    kind = file.checksum.partition(":")[0]
    with HTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.content, server.downloads = content, 0
        url = f"http://127.0.0.1:{server.server_port}/{Path(file.url).name}"
        stand_in = dataclasses.replace(file, url=url, checksum=f"{kind}:{checksums[kind]}")
        patch.setitem(PUBLISHED, name, stand_in)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
