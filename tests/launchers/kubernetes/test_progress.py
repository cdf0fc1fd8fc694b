import datetime
import ipaddress
import json
import queue
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from launchers.kubernetes.plane import until

from stemloop.launchers.kubernetes import progress


def certificate(file):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=trainer"), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    file.write_bytes(signed.public_bytes(pem) + private)


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    """Its status server, which answers a post only once `server.answer` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.posts.put((self.headers["Authorization"], body["trainerStatus"]))
            server.answer.wait(60)
            self.send_response(200)
            self.end_headers()

    certificate(tmp_path / "ca.pem")
    (tmp_path / "token").write_text("first\n")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "ca.pem")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.posts, server.answer = queue.Queue(), threading.Event()
        values = (
            f"https://127.0.0.1:{server.server_port}/s",
            tmp_path / "token",
            tmp_path / "ca.pem",
        )
        for name, value in zip(progress.VARIABLES, values, strict=True):
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.answer.set()
        server.shutdown()


def test_reports_are_few_never_wait_and_include_the_last(trainer, tmp_path):
    progress.report_progress(1, 4, {"loss": 0.25, "bad": float("nan")})
    token, first = trainer.posts.get(timeout=60)
    assert (token, first["progressPercentage"]) == ("Bearer first", 25)
    assert first["metrics"] == [{"name": "loss", "value": "0.25"}]
    (tmp_path / "token").write_text("second")
    for step in (2, 3, 4):  # while the first is unanswered
        progress.report_progress(step, 4, {})
    trainer.answer.set()
    token, last = trainer.posts.get(timeout=60)
    assert (token, last["progressPercentage"]) == ("Bearer second", 100)
    assert last["estimatedRemainingSeconds"] == 0


def test_a_failed_report_is_only_a_note(trainer, tmp_path, caplog):
    (tmp_path / "token").unlink()
    progress.report_progress(1, 1, {})
    until(lambda: "did not take the progress report" in caplog.text)


def test_elsewhere_nothing_happens(monkeypatch):
    monkeypatch.delenv(progress.VARIABLES[0], raising=False)
    before = progress._reporter.cache_info()
    progress.report_progress(1, 1, {})
    assert progress._reporter.cache_info() == before
