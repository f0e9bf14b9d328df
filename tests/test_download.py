"""MedMNIST's download, from a server on this machine that fails in the usual ways."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from conftest import refusal
from medmnist import INFO

from support import download, storage

CONTENT = np.random.default_rng(0).bytes(2**20)
CHECKSUM = storage.digest(CONTENT)
PART = 2**17  # sent before a transfer breaks off


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else ""
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        self.server.starts.append(start)
        if fault == "silence":
            return time.sleep(0.6)
        if fault.isdigit():
            return self.send_error(int(fault))
        whole = "no ranges" in fault
        body = CONTENT[::-1] if fault == "other" else CONTENT if whole else CONTENT[start:]
        self.send_response(200 if whole else 206)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[:PART] if "cut" in fault or fault == "stall" else body)
        if fault == "stall":
            time.sleep(0.6)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "PATIENCE", 0.3)
    monkeypatch.setattr(download, "RETRY", download.RETRY.new(backoff_factor=0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.starts = f"http://127.0.0.1:{server.server_port}/blood.npz", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        (["504", "silence"], [0, 0, 0]),
        (["cut", "504", "stall"], [0, 1, 1, 2]),
        (["cut"] * 7, range(8)),
        (["cut", "cut", "no ranges"], [0, 1, 2]),
    ],
)
def test_a_download_goes_on_from_where_it_broke_off(server, tmp_path, faults, starts):
    server.faults = faults
    download.download(server.url, CHECKSUM, tmp_path / "blood.npz")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [CONTENT]
    assert server.starts == [start * PART for start in starts]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("504", "504"),
        ("404", "404"),
        ("silence", "timed out"),
        ("no ranges, cut", "Connection broken"),
        ("other", "another file"),
    ],
)
def test_a_failed_download_says_what_to_do_and_leaves_no_file(
    server, tmp_path, capsys, monkeypatch, fault, cause
):
    server.faults, data = [fault] * 20, tmp_path / "data"
    monkeypatch.setitem(INFO["pathmnist"], "url_128", server.url)
    monkeypatch.setitem(INFO["pathmnist"], "MD5_128", CHECKSUM)
    words = ["path", 0.3, "--size", 128, "--data-dir", data, "--work", tmp_path / "run"]
    message = refusal(capsys, 1, *words)
    for part in cause, server.url, CHECKSUM, "data/pathmnist_128.npz", "digits":
        assert part in message
    assert not list(data.iterdir())


def test_a_truncated_file_is_named_with_its_address_and_kept(toy, tmp_path, capsys):
    cut = tmp_path / "bloodmnist.npz"
    cut.write_bytes(toy.read_bytes()[:5000])
    words = ["blood", 0.3, "--size", 28, "--data-dir", tmp_path, "--work", tmp_path / "run"]
    message = refusal(capsys, 1, *words)
    assert INFO["bloodmnist"]["url"] in message and "delete it" in message and cut.exists()
