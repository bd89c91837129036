"""Loopback servers that take alerts and mail, and a fleet that fails now."""

import email
import email.policy
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fleetview_core.config.alert_settings import AlertSettings
from fleetview_core.util.times import MINUTE, now
from tests.rig.fleets import send_host
from tests.rig.programs import eventually

AT_ONCE = AlertSettings(group_wait=0, group_interval=0, resolve_wait=0)


class Outage:
    """CUDA has failed on these hosts for ten minutes, since a driver upgrade. Their newest reading is still fresh."""

    def __init__(self, served, *hosts, pool=None):
        self._served, self._hosts = served, hosts
        self._common = {"start": now() - 20 * MINUTE, "pool": pool}
        for host in hosts:
            send_host(served, host, 20, fails=[(10, 20)], drivers=[(0, "550.54"), (9, "570.86")], **self._common)
        served.client.analyze()

    def end(self):
        for host in self._hosts:
            send_host(self._served, host, 24, since=20, **self._common)
        self._served.client.analyze()


class _Running:
    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        self.address = f"127.0.0.1:{self.server_address[1]}"
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Hook(_Running, ThreadingHTTPServer):
    """Answers `status`, once `open` is set, and keeps what it accepted."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HookHandler)
        self.status, self.open, self.requests, self.refused = 200, threading.Event(), [], []
        self.most_bytes, self.headers = 2**20, {}
        self.open.set()

    @property
    def url(self):
        return f"http://{self.address}"

    def bodies(self, path="/"):
        return [body for at, _, body in list(self.requests) if at == path]

    def wait(self, count, path="/"):
        return eventually(lambda: len(self.bodies(path)) >= count and self.bodies(path))


class _HookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        size = int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(size) or "null")
        self.server.open.wait(60)
        status = 413 if size > self.server.most_bytes else self.server.status
        (self.server.requests if status == 200 else self.server.refused).append((self.path, self.headers, body))
        answer = b'{"requestId": "1"}'
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Mailbox(_Running, socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _SmtpHandler)
        self.mails = []

    @property
    def url(self):
        return f"mailto://{self.address}?from=fleetview@example.org&to=oncall@example.org"


class _SmtpHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"QUIT"):
                self.wfile.write(b"221 bye\r\n")
                return
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                raw = b"".join(part.removeprefix(b".") for part in iter(self.rfile.readline, b".\r\n"))
                self.server.mails.append(email.message_from_bytes(raw, policy=email.policy.default))
            self.wfile.write(b"250 ok\r\n")
