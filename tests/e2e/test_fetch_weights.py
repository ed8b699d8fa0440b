"""data/fetch_weights.py, against a server of the test's own."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from harness import ROOT

HEADER = json.dumps({"x": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}).encode()
WEIGHTS = len(HEADER).to_bytes(8, "little") + HEADER + b"abcd"


@pytest.fixture
def hub():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.status, server.body = [], 200, WEIGHTS
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(hub, target):
    return subprocess.run(
        [sys.executable, "-S", ROOT / "data" / "fetch_weights.py", "resnet18", "--out", target],
        env={
            **os.environ,
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "no_proxy": "127.0.0.1",
        },
        capture_output=True,
        text=True,
    )


def test_a_model_is_fetched_once(hub, tmp_path):
    target = tmp_path / "new" / "features.safetensors"
    assert [fetch(hub, target).returncode for _ in range(2)] == [0, 0]
    assert target.read_bytes() == WEIGHTS
    assert hub.paths == ["/timm/resnet18.a1_in1k/resolve/main/model.safetensors"]


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [(403, b"", "403"), (200, WEIGHTS[:-1], "whole safetensors"), (200, b"<html>", "whole")],
    ids=["refused", "cut", "page"],
)
def test_a_failed_download_leaves_nothing(hub, tmp_path, status, body, message):
    hub.status, hub.body = status, body
    result = fetch(hub, tmp_path / "features.safetensors")
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_another_file_is_not_overwritten(hub, tmp_path):
    (target := tmp_path / "notes.txt").write_text("mine")
    assert fetch(hub, target).returncode == 2
    assert target.read_text() == "mine"
