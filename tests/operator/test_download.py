# SPDX-License-Identifier: Apache-2.0
"""The downloader, against the test cluster's mirror on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import pytest

from hack.testcluster import mirror
from hostler_api.errors import HostlerError
from hostler_operator.download.command import fill
from hostler_operator.download.hub import Hub

FIRST, SECOND = "1" * 40, "2" * 40
WEIGHTS = bytes(range(256)) * 1024
FILES = {"config.json": b"{}", "model.safetensors": WEIGHTS, "empty.txt": b""}
UNWANTED = {"pytorch_model.bin": b"a", "consolidated.safetensors": b"b", "onnx/model.json": b"c"}


class Unreliable(mirror.Mirror):
    def send_content(self, content):
        piece = self.server.tamper(content.read())
        self.server.sent.append(len(piece))
        self.wfile.write(piece)

    def log_message(self, *_):
        pass


class Origin(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), type("Handler", (Unreliable,), {"cache": folder}))
        self.folder = folder / "models--owner--model"
        self.sent, self.tamper = [], lambda piece: piece

    def push(self, commit, files):
        for name, content in files.items():
            is_large = name.endswith(".safetensors")
            digest = (
                hashlib.sha256(content) if is_large else hashlib.sha1(b"blob %d\0" % len(content) + content)
            )
            blob, link = self.folder / "blobs" / digest.hexdigest(), self.folder / "snapshots" / commit / name
            for path in (blob, link, self.folder / "refs/main"):
                path.parent.mkdir(parents=True, exist_ok=True)
            blob.write_bytes(content)
            link.symlink_to(blob)
        (self.folder / "refs/main").write_text(commit)


@pytest.fixture
def origin(tmp_path, monkeypatch):
    with Origin(tmp_path / "origin") as server:
        server.push(FIRST, FILES | UNWANTED)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr("hostler_operator.download.command.RETRY_SECONDS", (0, 0))
        yield server
        server.shutdown()


@pytest.fixture
def download(origin, tmp_path):
    def download(name="one", repository="owner/model", revision="main", **options):
        progress = fill(tmp_path / "cache", name, Hub(repository), revision, **options)
        folder = tmp_path / "cache/revisions" / name
        return progress.commit, {path.name: path.read_bytes() for path in folder.iterdir()}

    return download


def test_it_takes_the_safetensors_and_the_small_files(download, capsys):
    assert download() == (FIRST, FILES)
    told = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (told["commit"], told["totalBytes"]) == (FIRST, len(WEIGHTS) + 2)


def test_dummy_weights_need_no_shard(download):
    assert download(with_weights=False)[1].keys() == {"config.json", "empty.txt"}


def test_a_new_revision_of_a_cached_commit_needs_no_hub(download, origin):
    download()
    shutil.rmtree(origin.folder)
    assert download("two", revision=FIRST) == (FIRST, FILES)


def test_a_moved_branch_changes_only_new_revisions_which_fetch_only_what_differs(download, origin):
    download()
    origin.sent.clear()
    origin.push(SECOND, newer := FILES | {"config.json": b"{ }"})
    assert download() == (FIRST, FILES)
    assert download("two") == (SECOND, newer)
    assert origin.sent == [3]


def test_a_connection_that_keeps_breaking_sends_no_byte_twice(download, origin):
    origin.tamper = lambda piece: piece[:30_000]
    assert download() == (FIRST, FILES)
    assert sum(origin.sent) == len(WEIGHTS) + 2


@pytest.mark.parametrize("left", [1000, len(WEIGHTS)])
def test_it_goes_on_from_what_a_killed_pod_left(download, origin, tmp_path, left):
    (blobs := tmp_path / "cache/blobs").mkdir(parents=True)
    (blobs / f"{hashlib.sha256(WEIGHTS).hexdigest()}.partial").write_bytes(WEIGHTS[:left])
    assert download() == (FIRST, FILES)
    assert sum(origin.sent) == len(WEIGHTS) - left + 2


def test_a_truncated_blob_is_fetched_again(download, tmp_path):
    download()
    os.truncate(tmp_path / "cache/revisions/one/model.safetensors", 5)
    assert download("two") == (FIRST, FILES)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_damaged_file_is_never_published(download, origin, tmp_path, name):
    origin.tamper = lambda piece: piece[::-1] if piece == FILES[name] else piece
    with pytest.raises(HostlerError, match=f"{name} of owner/model does not match its checksum"):
        download()
    assert not (tmp_path / "cache/revisions/one").exists()


def test_a_volume_that_is_too_small_is_refused_before_any_byte_moves(download, origin, tmp_path):
    huge = origin.folder / "blobs" / ("f" * 64)
    huge.touch()
    os.truncate(huge, shutil.disk_usage(tmp_path).free + 2**33)  # It is sparse.
    (origin.folder / "snapshots" / FIRST / "more.safetensors").symlink_to(huge)
    with pytest.raises(HostlerError, match=r"GiB free\. Raise model\.cache\.size") as refusal:
        download()
    assert (refusal.value.reason, origin.sent) == ("ModelCacheFull", [])


@pytest.mark.parametrize(
    ("asked", "files", "reason"),
    [
        ({"repository": "owner/absent"}, {}, "ModelNotFound"),
        ({"revision": "absent"}, {}, "ModelNotFound"),
        ({"repository": "gated/model"}, {}, "ModelAccessDenied"),
        ({}, {"model.gguf": b"a"}, "ModelNotFound"),
        ({}, {"config.json": b"{}", "pytorch_model.bin": b"a"}, "UnsupportedModel"),
    ],
)
def test_a_refusal_has_its_reason(download, origin, asked, files, reason):
    if files:
        origin.push(SECOND, files)
    with pytest.raises(HostlerError) as refusal:
        download(**asked)
    assert refusal.value.reason == reason


@pytest.mark.parametrize(("token", "status"), [(f"{mirror.GATED_TOKEN}\n", 0), ("hf_wrong", 1)])
def test_the_command_reports_how_it_ended_and_never_the_token(origin, tmp_path, token, status):
    command = [sys.executable, "-m", "hostler_operator", "download", "gated/model", "--name=one"]
    command += [f"--cache={tmp_path}/cache", f"--termination-log={tmp_path}/end"]
    done = subprocess.run(command, env=os.environ | {"HF_TOKEN": token}, capture_output=True, text=True)
    report = json.loads((tmp_path / "end").read_text())
    assert (done.returncode, done.stderr) == (status, "")
    assert report.get("reason", report.get("commit")) == ("ModelAccessDenied" if status else FIRST)
    assert token.strip() not in done.stdout


@pytest.mark.parametrize(
    ("variable", "value"),
    [("SSL_CERT_FILE", "/absent"), ("HF_TOKEN", "secrét"), ("https_proxy", "ftp://a:secrét@127.0.0.1")],
)
def test_a_setting_that_no_client_can_use_is_a_refusal(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    monkeypatch.delenv("no_proxy", raising=False)
    with pytest.raises(HostlerError, match="cannot begin") as refusal:
        Hub("owner/model")
    assert "secrét" not in refusal.value.message
