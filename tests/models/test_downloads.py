"""The real hub client against a hub on loopback."""

import errno
import hashlib
import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, hf_hub_download
from huggingface_hub.utils import _http

from pulse_peers.monitor.doctor.run_checks import check_model_access
from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.exporting import export_from_home
from pulse_peers.organiser.founding import found_run
from pulse_swarm.errors import PulseError
from pulse_swarm.models import hub
from pulse_swarm.storage.home import Home
from tests.models.families import save_family

NAME, COMMIT = "someone/tiny", "a" * 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_family("qwen3_5", tmp_path_factory.mktemp("model"))


@pytest.fixture
def mock_hub(monkeypatch, tmp_path, model):
    """Serves `model` to an empty cache. `status` fails every request, and `busy` one of each kind.

    A `mirror` serves files and nothing else, and its errors have none of the Hub's headers.
    """
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}

    class Hub(BaseHTTPRequestHandler):
        status, gated, admitted, mirror, requests = 200, False, True, False, 0
        busy = {}  # noqa: RUF012

        def do_GET(self):
            Hub.requests += 1
            path = self.path.partition("?")[0]
            kind = next((kind for kind in ("resolve", "tree", "auth-check") if f"/{kind}" in path), "info")
            name = path.rpartition("/")[2]
            if Hub.mirror and (kind != "resolve" or name not in files or NAME not in path):
                self.reply(404, b"")
            elif NAME not in path:
                self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            elif (status := Hub.busy.pop(kind, Hub.status)) != 200:
                self.reply(status, b"")
            elif kind in ("resolve", "auth-check") and not Hub.admitted:
                self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
            elif kind == "resolve" and name not in files:
                self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            elif kind == "resolve":
                self.reply(200, files[name], {"ETag": f'"{ids[name]}"', "X-Repo-Commit": COMMIT})
            else:
                tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in files]
                info = {"id": NAME, "sha": COMMIT, "gated": Hub.gated}
                self.reply(200, json.dumps(tree if kind == "tree" else info).encode())

        do_HEAD = do_GET

        def reply(self, status, body, headers=()):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        yield Hub
        server.shutdown()


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_bad_names_get_one_line(mock_hub):
    for call in (hub.resolve_revision, lambda name: hub.download(name, COMMIT)):
        with pytest.raises(PulseError, match=r"no model someone/absent .* Check the name"):
            call("someone/absent")
        with pytest.raises(PulseError, match="neither a folder nor a model name"):
            call("./no/such/folder")
    for mock_hub.status in (418, 503):
        with pytest.raises(PulseError, match=f"{mock_hub.status}.*Check the network"):
            hub.resolve_revision(NAME)
    mock_hub.mirror = True
    with pytest.raises(PulseError, match=r"absent/resolve/main/config.json answered 404\. Check the name\.$"):
        hub.resolve_revision("someone/absent")


def test_a_full_disk_is_not_blamed_on_the_network(mock_hub, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", full)
    with pytest.raises(PulseError, match=r"Can't store .*/hub: No space left"):
        hub.download(NAME, COMMIT)


def test_a_mirror_with_no_file_listing_serves_the_whole_model(mock_hub, model, monkeypatch):
    mock_hub.mirror = True
    folder = hub.download(NAME, hub.resolve_revision(NAME))
    assert {p.name: p.read_bytes() for p in folder.iterdir()} == {
        p.name: p.read_bytes() for p in model.iterdir()
    }
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.download(NAME, hub.resolve_revision(NAME)) == folder


def test_a_busy_hub_is_asked_again_and_the_export_is_whole(mock_hub, model, tmp_path):
    mock_hub.busy = {"info": 429, "tree": 503, "resolve": 503}
    run = found_run(tmp_path / "run", load_config(None, {"model": NAME, "exchange": "pulse"}))
    assert (run.spec.model.revision, mock_hub.busy) == (COMMIT, {})
    export_from_home(Home(tmp_path / "run"), tmp_path / "out", None)
    assert names(tmp_path / "out") == names(model) | {"README.md"}


def test_a_complete_cache_needs_no_hub(mock_hub, monkeypatch):
    snapshot = hub.download(NAME, hub.resolve_revision(NAME))
    mock_hub.requests, mock_hub.status = 0, 418
    assert hub.download(NAME, COMMIT) == snapshot
    assert mock_hub.requests == 0
    assert hub.resolve_revision(NAME) == COMMIT
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.download(NAME, hub.resolve_revision(NAME)) == snapshot


@pytest.mark.parametrize("listed", [False, True])
def test_a_half_filled_cache_is_completed_and_never_used_as_it_is(mock_hub, model, listed):
    if listed:
        (hub.download(NAME, COMMIT) / "chat_template.jinja").unlink()
    for name in names(model) - {"chat_template.jinja"}:
        hf_hub_download(NAME, name, revision=COMMIT)
    mock_hub.status = 418
    with pytest.raises(PulseError, match="Check the network"):
        hub.download(NAME, COMMIT)
    mock_hub.status = 200
    assert names(hub.download(NAME, COMMIT)) == names(model)


def test_a_gated_model_is_announced_and_a_volunteer_without_access_is_told(
    mock_hub, caplog, monkeypatch, tmp_path
):
    mock_hub.gated = "manual"
    hub.resolve_revision(NAME)
    assert "is gated, so every volunteer needs a Hugging Face account" in caplog.text
    assert check_model_access(NAME, COMMIT).verdict == "ok"
    mock_hub.admitted = False
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another machine"))
    finding = check_model_access(NAME, COMMIT)
    assert finding.verdict == "FAIL" and "Accept its terms" in finding.text
    with pytest.raises(PulseError, match="Accept its terms"):
        hub.download(NAME, COMMIT)
