"""`mmscformer download`, against a server on loopback that holds small archives."""

import hashlib
import io
import json
import os
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

import mmscformer
from mmscformer.apis.common import check_data_exists
from mmscformer.apis.download import DATASETS
from mmscformer.cli import main
from mmscformer.errors import DataError

from .helpers import config

LABELS = json.dumps({"images": [{"id": i} for i in range(3)], "annotations": [{"id": 1}]}).encode()
IMAGES = {f"{i}.jpg": os.urandom(20_000) for i in range(3)}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return buffer.getvalue()


def images_in(folder, suffix=".jpg"):
    return {f"{folder}/{Path(name).stem}{suffix}": image for name, image in IMAGES.items()}


def files_under(root):
    paths = (path for path in Path(root).rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


ANNOTATIONS = {f"annotations/instances_{split}2017.json": LABELS for split in ("train", "val")}
COCO = ANNOTATIONS | images_in("train2017") | images_in("val2017")
ADE = {
    name: image
    for kind, suffix in (("images", ".jpg"), ("annotations", ".png"))
    for split in ("training", "validation")
    for name, image in images_in(f"{kind}/{split}", suffix).items()
}


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        answer = server.answers.pop(0) if server.answers else None
        if answer == "busy":
            return self.send_error(503)
        if answer == "login":
            return self.send_error(200, explain="Please sign in")  # As an HTML page.
        if name not in server.archives:
            return self.send_error(404)
        whole, start = server.archives[name], 0
        if server.has_ranges and "Range" in self.headers:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        server.requests.append((name, start))
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(whole) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(whole) - 1}/{len(whole)}")
        self.end_headers()
        if name == server.breaks and server.requests.count((name, 0)) > 1:
            server.breaks = None
            if not server.recovers:
                del server.archives[name]  # The connection drops, and the retry finds nothing.
            whole = whole[:30_000]
        self.wfile.write(whole[start:])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Publisher)
    server.handle_error = lambda *_: None  # Asking for a size reads no body.
    server.requests = []
    server.has_ranges = True
    server.breaks = None  # The archive whose download is cut off.
    server.recovers = False
    server.answers = []  # For the next requests, in place of an archive.
    server.archives = {
        "annotations_trainval2017.zip": zipped(ANNOTATIONS | {"annotations/captions.json": "{}"}),
        "train2017.zip": zipped({"train2017/": ""} | images_in("train2017")),
        "val2017.zip": zipped(images_in("val2017")),
        "ADEChallengeData2016.zip": zipped({f"ADEChallengeData2016/{k}": ADE[k] for k in ADE}),
    }
    for name, (root, archives) in list(DATASETS.items()):
        local = [
            replace(
                archive,
                url=f"http://127.0.0.1:{server.server_port}/{archive.name}",
                contents=dict.fromkeys(archive.contents, 3),
                md5=None,
            )
            for archive in archives
        ]
        monkeypatch.setitem(DATASETS, name, (root, local))
    monkeypatch.setattr("mmscformer.apis.fetching._BLOCK_BYTES", 1000)
    monkeypatch.setattr("mmscformer.apis.fetching._BACKOFF_SECONDS", 0)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("dataset", "name", "files"),
    [("coco", "maskrcnn_scformer_l_1x_coco", COCO), ("ade20k", "fpn_scformer_l_40k_ade20k", ADE)],
)
def test_it_unpacks_what_the_recipe_reads_where_it_looks_and_only_once(
    server, dataset, name, files
):
    with pytest.raises(DataError, match=f"mmscformer download {dataset} "):
        check_data_exists(config(name), ["train"])
    assert main(["download", dataset]) == 0
    check_data_exists(config(name), ["train", "val", "test"])
    assert files_under(config(name).train_dataloader.dataset.data_root) == files
    server.requests.clear()
    assert main(["download", dataset]) == 0
    assert server.requests == []


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_broken_download_continues(server, has_ranges):
    server.breaks = "train2017.zip"
    server.has_ranges = has_ranges
    archives = dict(server.archives)
    with pytest.raises(DataError, match="again to continue"):
        mmscformer.download("coco", "my data")
    server.breaks = None
    server.archives = archives
    server.requests.clear()
    assert files_under(mmscformer.download("coco", "my data")) == COCO
    offset = 30_000 if has_ranges else 0
    assert server.requests == [("train2017.zip", 0), ("train2017.zip", offset)]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_dropped_connection_is_opened_again(server, has_ranges):
    server.breaks, server.recovers, server.has_ranges = "train2017.zip", True, has_ranges
    assert files_under(mmscformer.download("coco")) == COCO


@pytest.mark.parametrize("answers", [["busy"] * 3, [None, "busy", "busy"]])
def test_a_busy_server_is_asked_again(server, answers):
    server.answers = list(answers)
    assert files_under(mmscformer.download("ade20k")) == ADE


@pytest.mark.parametrize(
    ("answers", "message"),
    [(["login"], "web page"), ([None, "login"], "web page"), ([None] + ["busy"] * 9, "503")],
)
def test_a_failure_keeps_the_fetched_bytes(server, answers, message):
    partial = Path("ade/.mmscformer_download/ADEChallengeData2016.zip")
    partial.parent.mkdir(parents=True)
    half = server.archives[partial.name][:50_000]
    partial.write_bytes(half)
    server.answers = list(answers)
    with pytest.raises(DataError, match=message):
        mmscformer.download("ade20k", "ade")
    assert partial.read_bytes() == half


def test_an_archive_with_another_checksum_is_refused_and_kept(server, monkeypatch):
    root, (archive,) = DATASETS["ade20k"]
    published = server.archives[archive.name]
    checked = replace(archive, md5=hashlib.md5(published).hexdigest())
    monkeypatch.setitem(DATASETS, "ade20k", (root, [checked]))
    assert files_under(mmscformer.download("ade20k", "good")) == ADE
    other = zipped({f"ADEChallengeData2016/{name}": b"other" for name in ADE})
    server.archives[archive.name] = other
    with pytest.raises(DataError, match=checked.md5):
        mmscformer.download("ade20k", "bad")
    assert [contents for contents in files_under("bad").values() if contents] == [other]


def test_a_damaged_archive_is_downloaded_again(server):
    intact = server.archives["val2017.zip"]
    server.archives["val2017.zip"] = intact[:25_000] + bytes(100) + intact[25_100:]
    with pytest.raises(DataError, match=r"val2017\.zip is damaged"):
        mmscformer.download("coco")
    server.archives["val2017.zip"] = intact
    assert files_under(mmscformer.download("coco")) == COCO


def test_an_archive_with_too_few_images_is_refused(server):
    server.archives["val2017.zip"] = zipped({"val2017/0.jpg": IMAGES["0.jpg"]})
    with pytest.raises(DataError, match="has 1 images, where the published set has 3"):
        mmscformer.download("coco")


def test_no_member_leaves_the_folder(server, tmp_path):
    names = ["../out.jpg", "val2017/../../out.jpg", f"{tmp_path}/out.jpg", "val2017/run.sh"]
    server.archives["val2017.zip"] = zipped(images_in("val2017") | dict.fromkeys(names, "x"))
    mmscformer.download("coco", "coco")
    assert files_under(tmp_path) == {f"coco/{name}": COCO[name] for name in COCO}


def test_a_users_archive_is_used_and_kept(server):
    Path("coco").mkdir()
    own = server.archives.pop("train2017.zip")
    Path("coco/train2017.zip").write_bytes(own)
    assert files_under(mmscformer.download("coco", "coco")) == COCO | {"train2017.zip": own}


def test_a_users_file_is_not_replaced(server):
    own = Path("coco/annotations/instances_val2017.json")
    own.parent.mkdir(parents=True)
    own.write_text('{"images": []}')
    with pytest.raises(DataError, match="not the published file"):
        mmscformer.download("coco", "coco")
    assert own.read_text() == '{"images": []}'


def test_too_little_space_is_refused_before_the_download(server, monkeypatch):
    archives_alone = sum(len(server.archives[name]) for name in server.archives if "2017" in name)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=archives_alone))
    with pytest.raises(DataError, match="are free"):
        mmscformer.download("coco", "coco")
    assert not any(files_under("coco").values())


def test_an_absent_archive_names_its_url_and_another_way(server):
    del server.archives["val2017.zip"]
    with pytest.raises(DataError, match=r"127\.0\.0\.1.*val2017\.zip.*404.*put it into coco"):
        mmscformer.download("coco", "coco")


def test_the_urls_are_those_that_mmdet_lists():
    import mmdet

    listed = (Path(mmdet.__file__).parent / ".mim/tools/misc/download_dataset.py").read_text()
    urls = [archive.url for _, archives in DATASETS.values() for archive in archives]
    assert len(urls) == 4
    assert len({archive.md5 for _, archives in DATASETS.values() for archive in archives}) == 4
    assert [url for url in urls if f"'{url}'" not in listed] == []
