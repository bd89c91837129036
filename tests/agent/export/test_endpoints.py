import http.server
import threading
import time
from email.utils import formatdate

import pytest

from fleetview import FleetviewError
from fleetview_agent.export.endpoints import of_environment
from tests.rig.programs import eventually


def test_the_standard_variables_name_another_endpoint_and_its_clock_shows_skew(site, machine):
    taken = []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            taken.append((self.path, self.headers["api-key"], self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(200)
            self.send_header("Date", formatdate(time.time() - 7200, usegmt=True))
            self.send_header("Content-Type", "application/x-protobuf")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        variables = {
            "ENDPOINT": f"http://127.0.0.1:{server.server_port}/otlp",
            "HEADERS": "api-key=a%20b",
            "COMPRESSION": "none",
        }
        environment = machine.environment | {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
        agent = site.start("agent", "--interval", "0.3", environment=environment)
        eventually(
            lambda: (
                any(b"2h ahead" in body for _, _, body in taken) and any(b"hw.power" in body for _, _, body in taken)
            )
        )
        server.shutdown()
    assert {one[:2] for one in taken} == {("/otlp/v1/logs", "a b"), ("/otlp/v1/metrics", "a b")}
    assert "a b" not in agent.output


def test_a_signals_own_endpoint_is_taken_whole_and_grpc_is_refused():
    found = of_environment({"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "http://127.0.0.1:1/in"})
    assert {signal: one.path for signal, one in found.items()} == {"metrics": "/in"}
    with pytest.raises(FleetviewError, match="only http/protobuf"):
        of_environment({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
