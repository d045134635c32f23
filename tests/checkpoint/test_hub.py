"""What is fetched from a hub, and when. The hub is a small server on loopback."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import pytest
import torch
from families import edit_config
from quantized import EVEN_SIZES, MAKERS, write_gguf
from safetensors.torch import load_file, save_file
from support import EXACT, FIXTURE_TOKENS, assert_matches, random_model, random_prompts

import lamina

TOKEN = "hf_made_up"
ANY_MACHINE = ["--bandwidth", 10, "--flops", 100]


class Hub(BaseHTTPRequestHandler):
    """Serves ROOT/OWNER/NAME/REVISION/. A repository named "private" needs the token."""

    def do_HEAD(self):
        self.answer(with_body=False)

    def do_GET(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        path = unquote(self.path.partition("?")[0])
        listing = re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(\w+))?", path)
        asked = listing or re.fullmatch(r"/(\w+/\w+)/resolve/(\w+)/(.+)", path)
        if not asked or (asked[1].endswith("private") and self.headers["Authorization"] != f"Bearer {TOKEN}"):
            return self.send(404, {"X-Error-Code": "RepoNotFound"}, b"", with_body)
        commits = {
            hashlib.sha1(bytes(folder)).hexdigest(): folder for folder in (self.server.root / asked[1]).iterdir()
        }
        commit = next((own for own, folder in commits.items() if (asked[2] or "main") in (own, folder.name)), None)
        if not commit:
            return self.send(404, {"X-Error-Code": "RevisionNotFound"}, b"", with_body)
        files = {file.relative_to(commits[commit]).as_posix(): file for file in commits[commit].rglob("*.*")}
        if listing:
            siblings = [{"rfilename": name, "size": file.stat().st_size} for name, file in files.items()]
            return self.send(200, {}, json.dumps({"id": asked[1], "sha": commit, "siblings": siblings}).encode(), True)
        if asked[3] not in files:
            return self.send(404, {"X-Error-Code": "EntryNotFound"}, b"", with_body)
        content = files[asked[3]].read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.send(206, headers, content[int(part[1]) : int(part[2]) + 1], with_body)
        if with_body:
            self.server.downloaded.append(asked[3])
        return self.send(200, headers, content, with_body)

    def send(self, status, headers, body, with_body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if with_body:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root = tmp_path / "hub"
        server.downloaded = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setenv("no_proxy", "*")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_shards_have_the_names_that_the_index_gives(hub, llama):
    folder = shutil.copytree(llama.folder, hub.root / "owner/model/main")
    tensors = load_file(llama.folder / "model.safetensors")
    weight_map = {name: f"parts/layers-{len(name) % 2}.safetensors" for name in tensors}
    (folder / "parts").mkdir()
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_matches(lamina.load("owner/model", **EXACT), llama.model, random_prompts(5))
    assert {name for name in hub.downloaded if name.endswith("safetensors")} == set(weight_map.values())


def test_a_revision_and_a_token(hub, llama, mistral, cli, tmp_path):
    shutil.copytree(llama.folder, hub.root / "owner/private/main")
    shutil.copytree(mistral.folder, hub.root / "owner/private/old")
    with pytest.raises(lamina.LaminaError, match="if it is private"):
        lamina.load("owner/private")
    with pytest.raises(lamina.LaminaError, match="no revision 'new'"):
        lamina.load("owner/private", revision="new", token=TOKEN)
    for revision, tiny in [(None, llama), ("old", mistral)]:
        assert_matches(lamina.load("owner/private", revision=revision, token=TOKEN, **EXACT), tiny.model, [[3] * 20])
    saved = cli("plan", "owner/private", "--model_revision", "old", "--token", TOKEN, *ANY_MACHINE, saved=True)
    assert saved["cells"][0]["settings"]["revision"] == "old"
    assert TOKEN not in json.dumps(saved)


def test_a_token_is_never_quoted_and_a_folder_has_no_revision(llama):
    with pytest.raises(lamina.LaminaError, match="token cannot be that") as raised:
        lamina.load(llama.folder, token="hf_secret\nmore")
    assert "secret" not in str(raised.value)
    with pytest.raises(lamina.LaminaError, match="has no revision"):
        lamina.load(llama.folder, revision="main")


@pytest.mark.parametrize("model_impl", ["lamina", "transformers"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"vocab_size": 2**24, "hidden_size": 6 * 2**15}, "needs"),
    ],
)
def test_format_and_fit_are_decided_before_the_download(hub, llama, model_impl, fields, cause):
    edit_config(shutil.copytree(llama.folder, hub.root / "owner/model/main"), **fields)
    with pytest.raises(lamina.LaminaError, match=cause):
        lamina.load("owner/model", model_impl=model_impl)
    assert "model.safetensors" not in hub.downloaded


def test_plan_gives_the_stored_size_without_the_weights_and_then_offline(hub, cli, monkeypatch):
    shutil.copytree(MAKERS / "modelopt-nvfp4", hub.root / "owner/model/main")
    expected = lamina.load(MAKERS / "modelopt-nvfp4").stats.weight_bytes
    for _ in range(2):
        [cell] = cli("plan", "owner/model", *ANY_MACHINE, saved=True)["cells"]
        assert cell["metrics"]["weight_bytes"] == expected
        go_offline(monkeypatch)
    assert "model.safetensors" not in hub.downloaded


def test_a_gguf_by_its_type(hub, cli, monkeypatch):
    folder = hub.root / "owner/model/main"
    (folder / "Q4_0").mkdir(parents=True)
    oracle = random_model("llama", **EVEN_SIZES)
    write_gguf(folder / "Q4_0/tiny-Q4_0.gguf", oracle, lambda name: "Q4_0", split_max_tensors=12)
    for name in ("tiny-Q4_0_8_8.gguf", "tiny.BF16.gguf", "mmproj-F16.gguf"):
        (folder / name).write_text("not wanted")
    shutil.copyfile(MAKERS / "llama.gguf", folder / "tiny.f16.gguf")

    [cell] = cli("plan", "owner/model:q4_0", *ANY_MACHINE, saved=True)["cells"]
    assert not hub.downloaded
    engine = lamina.load("owner/model:Q4_0")
    assert engine.stats.weight_bytes == cell["metrics"]["weight_bytes"]
    assert hub.downloaded == [f"Q4_0/tiny-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    logits = [lamina.load(name).logits(FIXTURE_TOKENS) for name in ("owner/model:F16", MAKERS / "llama.gguf")]
    assert torch.equal(*logits)
    for name, cause in [("owner/model:Q8_0", "no GGUF file for Q8_0.*tiny.f16.gguf"), ("owner/model", "after a colon")]:
        with pytest.raises(lamina.LaminaError, match=cause):
            lamina.load(name)
    go_offline(monkeypatch)
    assert_matches(lamina.load("owner/model:Q4_0", **EXACT), oracle, random_prompts(5))


def test_a_gguf_that_does_not_fit_is_not_downloaded(hub, monkeypatch):
    (hub.root / "owner/model/main").mkdir(parents=True)
    shutil.copyfile(MAKERS / "llama.gguf", hub.root / "owner/model/main/tiny-F16.gguf")
    monkeypatch.setattr("lamina.utils.host.free_memory", lambda: 1000)
    with pytest.raises(lamina.LaminaError, match="needs"):
        lamina.load("owner/model:F16")
    assert not hub.downloaded


def test_an_index_cannot_name_a_file_elsewhere(tmp_path, llama):
    shutil.copy(llama.folder / "config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    with pytest.raises(lamina.LaminaError, match="outside its folder"):
        lamina.load(tmp_path)
