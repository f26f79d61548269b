"""`model.from` as a name, against a Hub on loopback."""

import hashlib
import http.server
import json
import shutil
import threading

import pytest
from hub import export
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from small_models import make_small

FIRST, SECOND = "1" * 40, "2" * 40


class Hub(http.server.ThreadingHTTPServer):
    """As the real one does, it redirects small files within itself, and large ones to another host."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {FIRST: files}
        self.main = FIRST
        self.requests = []
        self.token = None
        self.most_bytes = 2**30
        self.damage = b""


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.most_bytes] if "safetensors" in self.path else body)

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers))
        _, owner, name, verb, revision, file = self.path.split("/", 5)
        commit = hub.main if revision == "main" else revision
        if verb != "storage" and hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401)
        content = hub.commits.get(commit, {}).get(file)
        if (owner, name) != ("our", "model") or content is None:
            return self.answer(404)
        if verb == "resolve" and file.endswith(".safetensors"):
            place = f"http://localhost:{hub.server_port}/our/model/storage/{commit}/{file}"
            etag = f'"{hashlib.sha256(content).hexdigest()}"'
            return self.answer(
                302, Location=place, X_Repo_Commit=commit, X_Linked_Etag=etag, X_Linked_Size=len(content)
            )
        if verb == "resolve":
            return self.answer(307, Location=f"/our/model/cache/{commit}/{file}")
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        body = (hub.damage + content[len(hub.damage) :] if verb == "storage" else content)[start:]
        etag = f'"{hashlib.sha1(content).hexdigest()}"'
        return self.answer(206 if start else 200, body, X_Repo_Commit=commit, ETag=etag)

    do_HEAD = do_GET


@pytest.fixture
def hub(job, monkeypatch):
    folder = make_small(job, "gpt2", max_shard_size="200KB")
    job.file.write_text(
        '[model]\nfrom = "our/model"\nsequence = 17\n[data]\ntrain = "corpus.txt"\n'
        '[train]\nsteps = 2\nbatch = 2\n[output]\ndir = "out"\n'
    )
    with Hub({path.name: path.read_bytes() for path in folder.iterdir()}) as server:
        threading.Thread(target=server.serve_forever).start()
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(job.folder / "hf"))
        monkeypatch.setenv("no_proxy", "*")
        yield server
        server.shutdown()


def downloads(hub):
    return [
        (path, headers["Range"])
        for verb, path, headers in hub.requests
        if verb == "GET" and "/storage/" in path
    ]


def test_a_name_trains_as_its_folder_does_from_hugging_faces_own_cache(job, hub):
    job.run(via="launch", ranks=2)
    job.run(model__from="model", output__dir="local")
    assert job.losses() == pytest.approx(job.losses("local"), rel=1e-2)
    assert len(downloads(hub)) == len(set(downloads(hub))) > 1

    cache = job.folder / "hf/hub"
    for name, content in hub.commits[FIRST].items():
        with open(try_to_load_from_cache("our/model", name, cache), "rb") as file:
            assert file.read() == content
    hub.requests.clear()
    job.run(output__dir="offline", env={"HF_HUB_OFFLINE": "1"})
    job.run(output__dir="pinned", model__from=f"our/model@{FIRST}")
    assert not hub.requests
    hub.shutdown()
    hub.server_close()
    assert "the Hub cannot be reached" in job.run(output__dir="unplugged").stdout


def test_what_hugging_faces_client_has_downloaded_is_used(job, hub):
    for name in hub.commits[FIRST]:
        hf_hub_download(
            "our/model", name, cache_dir=job.folder / "hf/hub", endpoint=f"http://127.0.0.1:{hub.server_port}"
        )
    hub.requests.clear()
    job.run()
    assert not downloads(hub)


def test_an_interrupted_download_resumes_and_is_checked(job, hub):
    hub.damage = b"????"
    assert "wrong checksum" in job.run("prepare", status=1).stderr
    hub.damage, hub.most_bytes = b"", 50_000
    job.run()
    assert {"bytes=50000-", "bytes=100000-"} <= {span for _, span in downloads(hub)}


def test_the_token_goes_to_the_hub_alone_and_a_refusal_says_why(job, hub):
    assert (
        "is not a folder, and the Hub has no such model" in job.run(model__from="our/modle", status=2).stderr
    )
    assert "HF_HUB_OFFLINE" in job.run(status=2, env={"HF_HUB_OFFLINE": "1"}).stderr
    hub.token = "hf_secret"
    assert "set HF_TOKEN" in job.run(status=2).stderr
    job.run(model__from=f"our/model@{SECOND}", status=2, env={"HF_TOKEN": hub.token})
    assert not list(job.folder.rglob(".no_exist"))
    result = job.run(env={"HF_TOKEN": hub.token})
    assert hub.token not in result.stdout + result.stderr
    assert {headers["Authorization"] for _, path, headers in hub.requests if "/storage/" in path} == {None}


def test_an_elastic_job_keeps_its_revision_when_main_moves(job, hub, cluster):
    config = json.loads(hub.commits[FIRST]["config.json"]) | dict(layer_norm_epsilon=0.1)
    hub.commits[SECOND] = hub.commits[FIRST] | {"config.json": json.dumps(config).encode()}
    cluster.start([1])
    cluster.await_saved(1)
    hub.main = SECOND
    cluster.start_guest(1, env={"HF_HOME": str(job.folder / "other-hf")})
    cluster.await_saved(2)
    assert (job.folder / "other-hf/hub/models--our--model/snapshots" / FIRST).is_dir()
    assert not [path for path, _ in downloads(hub) if SECOND in path]


def test_frozen_weights_stay_those_of_the_first_commit_when_main_moves(job, hub):
    lora = dict(lora__rank=2)
    job.run(train__steps=1, **lora)
    weights = min(name for name in hub.commits[FIRST] if name.endswith(".safetensors"))
    hub.commits[SECOND] = hub.commits[FIRST] | {weights: hub.commits[FIRST][weights][:-4] + bytes(4)}
    hub.main = SECOND
    assert f"it began with our/model@{FIRST}" in job.run(status=2, **lora).stderr

    shutil.rmtree(job.folder / "hf")
    hub.requests.clear()
    export(job)
    assert {path.split("/")[4] for path, _ in downloads(hub)} == {FIRST}
    job.run(model__from=f"our/model@{FIRST}", **lora)
    assert job.steps("resume") == [1]
