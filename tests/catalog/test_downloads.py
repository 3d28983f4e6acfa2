"""Downloads, against a server on loopback that answers as the hub and D4RL's server do."""

import hashlib
import json
import os
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from toys import best_valve, run_command, walk, write_hdf5

import offrl

COMMIT = "c" * 40
MIRRORED = "/datasets/imone/D4RL/resolve/main/ant_medium_expert-v2.hdf5"
OFFICIAL = "/d4rl/gym_mujoco_v2/ant_medium_expert-v2.hdf5"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path).replace(COMMIT, "main")
        server.requests.append(path)
        body = self.listing(path) if path.startswith("/api/datasets/") else server.files.get(path)
        first = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(404 if body is None else 206 if first else 200)
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        body = (body or b"")[first:]
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            body = body[: len(body) // 2] if path in server.cut else body
            server.sent[path] += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def listing(self, path):
        repository = "/".join(path.split("/")[3:5])
        prefix = f"/datasets/{repository}/resolve/main/"
        files = {k.removeprefix(prefix): v for k, v in self.server.files.items() if prefix in k}
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": k, "size": len(v), "oid": hashlib.sha1(v).hexdigest()}
                for k, v in files.items()
            ]
            return json.dumps(tree).encode()
        siblings = [{"rfilename": name} for name in files]
        return json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.cut, server.requests = {}, set(), []
        server.sent = Counter()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("OFFRL_D4RL_SERVER", f"{address}/d4rl")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def content(tmp_path):
    return write_hdf5(tmp_path / "source.hdf5", walk([5, 7], "to")).read_bytes()


def inspect(name):
    finished = run_command("inspect", name, "--json")
    assert "Traceback" not in finished.stderr
    return json.loads(finished.stdout) if finished.returncode == 0 else finished.stderr


def cached_files():
    found = Path(os.environ["OFFRL_CACHE"]).rglob("*")
    return sorted(path.name for path in found if path.is_file() and path.suffix != ".lock")


@pytest.mark.parametrize("place", [MIRRORED, OFFICIAL])
def test_a_d4rl_name_is_fetched_once_from_either_host(server, content, place):
    server.files[place] = content
    summary = inspect("ant-medium-expert-v2")
    assert (summary["name"], summary["env"], summary["steps"]) == (
        "ant-medium-expert-v2",
        "Ant-v4",
        12,
    )
    assert cached_files() == ["ant_medium_expert-v2.hdf5"]
    server.requests.clear()
    assert offrl.load_dataset("ant-medium-expert-v2").steps == 12
    assert not server.requests


def test_a_cut_download_or_a_login_page_says_what_to_do(server, content):
    server.files = {MIRRORED: b"<html>Please sign in</html>", OFFICIAL: content}
    server.cut.add(OFFICIAL)
    message = inspect("ant-medium-expert-v2")
    assert [name[-5:] for name in cached_files()] == [".part"]
    assert "built-in ant-medium-expert," in message
    place = Path(os.environ["OFFRL_CACHE"], "d4rl", "ant_medium_expert-v2.hdf5")
    assert str(place) in message
    place.write_bytes(content)
    assert offrl.load_dataset("ant-medium-expert-v2").steps == 12


def test_a_minari_id_fetches_only_its_own_whole_folder(server, tmp_path):
    source = offrl.record("Tank-v0", lambda seen: best_valve(seen[0]), tmp_path / "made", size=40)
    prefix = "/datasets/farama-minari/mujoco/resolve/main/hopper"
    server.files[f"{prefix}/expert-v0/data/main_data.hdf5"] = b"another dataset"
    server.files[f"{prefix}/medium-v0/data/metadata.json"] = (
        source / "data/metadata.json"
    ).read_bytes()
    assert "built-in hopper-medium," in inspect("mujoco/hopper/medium-v0")
    assert cached_files() == []
    server.files[f"{prefix}/medium-v0/data/main_data.hdf5"] = (
        source / "data/main_data.hdf5"
    ).read_bytes()
    assert inspect("mujoco/hopper/medium-v0")["steps"] == 40
    assert cached_files() == ["main_data.hdf5", "metadata.json"]
    assert not any("expert" in path for path in server.requests)


def test_offline_errors_name_the_way_out(server, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    message = inspect("mujoco/ant/expert-v0")
    assert str(Path(os.environ["OFFRL_CACHE"], "minari/mujoco/ant/expert-v0/data")) in message
    assert "built-in ant-expert," in message


def test_files_that_d4rl_or_minari_fetched_are_used_in_place(content):
    Path(os.environ["D4RL_DATASET_DIR"], "hopper_medium-v2.hdf5").write_bytes(content)
    assert offrl.load_dataset("hopper-medium-v2").origin.env == "Hopper-v4"
    offrl.record("Tank-v0", lambda seen: 50, os.environ["MINARI_DATASETS_PATH"], size=20)
    assert offrl.load_dataset("tank/policy-v0").steps == 20
    assert cached_files() == []


@pytest.mark.parametrize("place", [MIRRORED, OFFICIAL])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_download_carries_on_unless_the_file_has_changed(server, content, place, is_replaced):
    server.files[place] = content[::-1] if is_replaced else content
    server.cut.add(place)
    assert "which are kept" in inspect("ant-medium-expert-v2")
    server.files[place], server.cut = content, set()
    assert inspect("ant-medium-expert-v2")["steps"] == 12
    assert server.sent[place] == len(content) + is_replaced * (len(content) // 2)
    assert cached_files() == ["ant_medium_expert-v2.hdf5"]


def test_a_finished_download_is_kept_though_it_cannot_be_read(server):
    prefix = "/datasets/farama-minari/toys/resolve/main/text-v0/data"
    server.files = {f"{prefix}/metadata.json": b"{}", f"{prefix}/main_data.hdf5": b"steps"}
    assert "metadata.json is not Minari's" in inspect("toys/text-v0")
    assert cached_files() == ["main_data.hdf5", "metadata.json"]


@pytest.mark.parametrize("name", ["ant-medium-expert-v2", "toys/walk-v0"])
def test_a_bug_in_a_download_is_not_blamed_on_the_server(monkeypatch, name):
    def mistaken(*arguments):
        raise KeyError("planted")

    files = ["walk-v0/data/metadata.json", "walk-v0/data/main_data.hdf5"]
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr("offrl.catalog.downloads._from_hub", mistaken)
    with pytest.raises(KeyError, match="planted"):
        offrl.load_dataset(name)
