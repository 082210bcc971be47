"""Downloads, by the Hub's real client from a stand-in for its server. No socket is opened."""

import hashlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.utils import _http

from fastvideo_cli.weights.hub import fetch_file, lora_of_repository
from fastvideo_cli.weights.lora_files import config_beside
from fastvideo_cli.weights.spec import locate
from tests.support.oracle import BASE, error, ours, stock, stock_pipeline
from tests.support.weight_files import write_lora

httpx = getattr(_http, "httpx2", None) or _http.httpx  # whichever this release of the client is built on
REVISION = "b" * 40
SMALL = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 1}
UNUSED = [
    "README.md",
    "whole-model.safetensors",
    "upsampler/config.json",
    "upsampler/diffusion_pytorch_model.safetensors",
    "text_encoder/diffusion_pytorch_model.fp16.safetensors",
    "text_encoder/pytorch_model.bin",
    "tokenizer/tokenization_custom.py",
    "transformer/diffusion_pytorch_model-00001-of-00099.safetensors",
]


class Hub:
    """Serves one repository, owner/tiny."""

    def __init__(self, files):
        self.files, self.sent, self.is_up = files, [], True

    def __call__(self, request):
        path = request.url.path
        if not self.is_up:
            raise httpx.ConnectError("The network is down.")
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in self.files.items()
            ]
            return httpx.Response(200, json=tree)
        if path.startswith("/api/models/owner/tiny"):
            siblings = [{"rfilename": name} for name in self.files]
            return httpx.Response(200, json={"id": "owner/tiny", "sha": REVISION, "siblings": siblings})
        name = path.split("/", 5)[-1]  # after /owner/tiny/resolve/REVISION/
        if name not in self.files:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        data = self.files[name]
        if request.method == "GET":
            self.sent.append(name)
        return httpx.Response(
            200, headers={"X-Repo-Commit": REVISION, "ETag": hashlib.sha1(data).hexdigest()}, content=data
        )


@pytest.fixture
def hub(model, monkeypatch):
    stock_pipeline(model()).save_pretrained("sharded", max_shard_size="100KB")
    files = {str(path.relative_to("sharded")): path.read_bytes() for path in Path("sharded").rglob("*.*")}
    server = Hub(files | {name: name.encode() for name in UNUSED})
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(server)))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").absolute()))
    yield server
    huggingface_hub.set_client_factory(_http.default_client_factory)


def test_a_download_says_its_size_and_takes_only_what_is_loaded(hub, model, caplog):
    assert error(ours("owner/tiny", BASE | SMALL), stock(model(), **SMALL)) < 1e-4
    assert sorted(hub.sent) == sorted(hub.files.keys() - set(UNUSED))
    assert sum("transformer/diffusion_pytorch_model-" in name for name in hub.sent) > 1
    assert f"Downloading {sum(len(hub.files[name]) for name in hub.sent) / 1e6:.1f} MB of owner/tiny" in caplog.text

    caplog.clear()
    hub.sent.clear()
    for is_up in (True, False):
        hub.is_up = is_up
        assert error(ours("owner/tiny", BASE | SMALL), stock(model(), **SMALL)) < 1e-4
    assert not hub.sent
    assert "Downloading" not in caplog.text


def test_step_videos_download_leaves_out_its_kernel_and_then_runs_offline(hub, model):
    folder = Path(model("stepvideo"))
    hub.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    settings = BASE | SMALL | {"num_frames": 17}
    online = ours("owner/tiny", settings)
    assert {name.split("/")[0] for name in hub.files.keys() - hub.sent} == {"lib", "scheduler"}
    hub.is_up = False
    assert error(ours("owner/tiny", settings), online) == error(ours(folder, settings), online) == 0


def test_a_download_that_cannot_fit_does_not_start(hub, fastvideo, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    message = fastvideo("generate", model_path="owner/tiny", status=2, **BASE).stderr
    assert "0.1 MB are free" in message
    assert "HF_HUB_CACHE" in message
    assert not [name for name in hub.sent if name.endswith(".safetensors")]


def test_a_replaced_transformer_is_not_downloaded_and_its_replacement_is_announced(hub, fastvideo, model):
    hub.files["single.safetensors"] = Path(model(), "transformer/diffusion_pytorch_model.safetensors").read_bytes()
    single = "owner/tiny/single.safetensors"
    notices = fastvideo("generate", model_path="owner/tiny", transformer_path=single, **BASE | SMALL).stderr
    assert f"Downloading {len(hub.files['single.safetensors']) / 1e6:.1f} MB of {single}" in notices
    assert [name for name in hub.sent if name.startswith("transformer/")] == ["transformer/config.json"]


def test_a_model_with_only_pickles_is_refused_before_any_weights_are_downloaded(hub, fastvideo):
    hub.files["vae/diffusion_pytorch_model.bin"] = hub.files.pop("vae/diffusion_pytorch_model.safetensors")
    assert "vae has no safetensors weights" in fastvideo("generate", model_path="owner/tiny", status=2, **BASE).stderr
    assert not [name for name in hub.sent if name.endswith((".safetensors", ".bin"))]


def test_a_variant_is_downloaded_where_there_is_no_plain_copy(hub, model):
    plain = "vae/diffusion_pytorch_model.safetensors"
    hub.files[plain.replace(".s", ".bf16.s")] = hub.files.pop(plain)
    hub.files[plain.replace(".s", ".fp16.s")] = b"not read"
    assert error(ours("owner/tiny", BASE | SMALL), stock(model(), **SMALL)) < 1e-4
    assert [name for name in hub.sent if name.startswith("vae/d")] == [plain.replace(".s", ".bf16.s")]


def test_pefts_config_comes_with_its_lora(hub):
    hub.files |= {
        "a/adapter_model.safetensors": b"a",
        "a/adapter_config.json": b"{}",
        "b/adapter_model.safetensors": b"b",
    }
    configs = [config_beside(locate(f"owner/tiny/{x}/adapter_model.safetensors", "lora_path", True)) for x in "ab"]
    assert configs[0].read_bytes() == b"{}" and configs[1] is None


@pytest.fixture
def forgetful():
    """What the Hub said is otherwise kept for some minutes."""

    def forget():
        fetch_file.cache_clear()
        lora_of_repository.cache_clear()

    forget()
    yield forget
    forget()


def test_a_repository_stands_for_its_only_lora(hub, model, forgetful):
    write_lora("style.safetensors", stock_pipeline(model()).transformer)
    expected = ours(model(), BASE | SMALL | {"lora_path": "style.safetensors"})
    hub.files = {"README.md": b"", "style.safetensors": Path("style.safetensors").read_bytes()}
    for hub.is_up in (True, False):
        forgetful()
        assert error(ours(model(), BASE | SMALL | {"lora_path": "owner/tiny"}), expected) == 0

    hub.is_up = True
    hub.files["other.safetensors"] = b""
    forgetful()
    with pytest.raises(ValueError, match=r"holds 2 \.safetensors files\. Name one: owner/tiny/other"):
        locate("owner/tiny", "lora_path", fetch=True)


def test_a_hub_that_is_down_is_a_failure_and_a_missing_file_is_bad_input(hub, fastvideo, model, forgetful):
    assert (
        "lacks that file"
        in fastvideo("generate", model_path=model(), lora_path="owner/tiny/none.safetensors", status=2, **BASE).stderr
    )
    hub.is_up = False
    Path("jobs.jsonl").write_text('{"lora_path": "owner/tiny"}')
    for source in ({"model_path": "owner/tiny"}, {"model_path": model(), "jobs": "jobs.jsonl"}):
        assert "could not be fetched from the Hub" in fastvideo("generate", **source, status=1, **BASE).stderr
