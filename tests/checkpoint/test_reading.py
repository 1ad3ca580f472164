import argparse
import functools
import http.server
import io
import os
import pickle
import random
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save

from mmscformer.checkpoint.reading import Checkpoint, read_checkpoint
from mmscformer.errors import CheckpointError

from .. import torchscript
from ..helpers import TEST_DATA


def torch_bytes(contents, **options):
    buffer = io.BytesIO()
    torch.save(contents, buffer, **options)
    return buffer.getvalue()


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("reader", [read_checkpoint, Checkpoint.read_metadata])
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "payload",
    [Calls(os.mkdir, "ran"), Calls(exec, "open('ran', 'w')"), torch.nn.ReLU(), np.array([{}])],
    ids=["mkdir", "exec", "module", "object array"],
)
def test_nothing_in_a_file_is_run(reader, zipped, payload):
    torch.save({"extra": payload}, "w.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(CheckpointError, match="not plain data"):
        reader("w.pth")
    assert not Path("ran").exists()


def test_getattr_reaches_nothing():
    torch.save({"x": Calls(getattr, torch._utils._rebuild_tensor_v2, "__globals__")}, "w.pth")
    assert vars(read_checkpoint("w.pth")["x"]) == {}


def test_numpy_values_become_plain_ones():
    contents = dict(
        scalar=np.float32(0.5),
        names=np.array(["cat", "円盤"]),
        columns=np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
        empty=np.zeros(0),
    )
    torch.save(
        {
            **contents,
            "args": argparse.Namespace(lr=1),
            "p": torch.nn.Parameter(torch.ones(1).bfloat16()),
        },
        "w.pth",
    )
    read = read_checkpoint("w.pth")
    assert {key: read[key] for key in contents} == {k: v.tolist() for k, v in contents.items()}
    assert read["p"].dtype == torch.bfloat16


def test_a_stock_checkpoint_from_numpy_1_and_torch_2_1():
    """Written by mmengine's own Runner from tests.engine.toy's epoch config."""
    path = TEST_DATA / "stock_numpy1.pth"
    assert b"numpy.core.multiarray" in path.read_bytes()
    assert b"HistoryBuffer" in path.read_bytes()
    checkpoint = read_checkpoint(path)
    assert checkpoint["meta"]["dataset_meta"]["palette"] == [[0, 0, 0], [9, 9, 9]]
    assert checkpoint["param_schedulers"][1]["milestones"] == {2: 1, 3: 1}
    assert checkpoint["state_dict"]["head.weight"].shape == (2, 6)


@pytest.mark.parametrize(
    "write",
    [torch_bytes, functools.partial(torch_bytes, _use_new_zipfile_serialization=False), save],
)
def test_a_file_cut_anywhere_is_named(write):
    whole = write({"weight": torch.randn(500)})
    for length in [0, len(whole) - 1, *random.Random(0).sample(range(32, len(whole)), 20)]:
        Path("w.pth").write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match=r"w\.pth is .*truncated"):
            read_checkpoint("w.pth")


def test_a_flipped_bit_is_noticed():
    weight = torch.randn(500)
    whole = torch_bytes({"weight": weight})
    damaged = bytearray(whole)
    damaged[whole.index(weight.numpy().tobytes()) + 100] ^= 1
    Path("w.pth").write_bytes(damaged)
    with pytest.raises(CheckpointError, match="checksum"):
        read_checkpoint("w.pth")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"<!DOCTYPE html><html>", "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1", "not a checkpoint"),
        (pickle.dumps({"a": 1}), "not a checkpoint"),
    ],
)
def test_a_foreign_file_is_named(contents, message):
    Path("w.pth").write_bytes(contents)
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint("w.pth")


def test_other_archives_are_named():
    with zipfile.ZipFile("w.zip", "w") as archive:
        archive.writestr("folder/w.pth", "")
    with pytest.raises(CheckpointError, match="a zip archive"):
        read_checkpoint("w.zip")
    torchscript.trace(torch.nn.ReLU(), torch.ones(1)).save("w.pt")
    with pytest.raises(CheckpointError, match="TorchScript"):
        read_checkpoint("w.pt")


@pytest.fixture
def server(monkeypatch):
    """Serves its ``files`` on loopback, with the headers that the hub's client asks for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = site.files.get(self.path)
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"") + site.withheld))
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", '"1"')
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(site.files.get(self.path, b""))

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.files = {}
        site.withheld = 0  # Bytes that Content-Length promises and the server never sends.
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.shutdown()


def test_urls_are_cached_by_their_whole_address(server):
    server.files = {f"/{n}/model.pth": torch_bytes({"n": n}) for n in (1, 2)}
    for _ in range(2):
        assert [read_checkpoint(f"{server.url}/{n}/model.pth")["n"] for n in (1, 2)] == [1, 2]
        server.files = {}


def test_a_bad_download_is_not_cached(server):
    url = f"{server.url}/w.pth"
    with pytest.raises(CheckpointError, match="404"):
        read_checkpoint(url)
    server.files["/w.pth"] = b"<html>Please sign in</html>"
    with pytest.raises(CheckpointError, match="a web page"):
        read_checkpoint(url)
    server.files["/w.pth"], server.withheld = torch_bytes({"n": 1})[:-9], 9
    with pytest.raises(CheckpointError, match="truncated"):
        read_checkpoint(url)
    server.files["/w.pth"], server.withheld = torch_bytes({"n": 1}), 0
    assert read_checkpoint(url) == {"n": 1}


def test_hub_names(server, monkeypatch, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    local = functools.partial(
        hub.hf_hub_download, endpoint=server.url, cache_dir=tmp_path, token=False
    )
    monkeypatch.setattr(hub, "hf_hub_download", local)
    server.files["/owner/repo/resolve/main/sub/w.safetensors"] = save({"w": torch.ones(2)})
    assert read_checkpoint("hf://owner/repo/sub/w.safetensors")["w"].tolist() == [1, 1]
    with pytest.raises(CheckpointError, match="Could not download"):
        read_checkpoint("hf://owner/repo/other.pth")
    with pytest.raises(CheckpointError, match="hf://owner/repo/file"):
        read_checkpoint("hf://owner/repo")
