"""The second reading of a large COCO file gives the same dataset, until any file changes."""

import json
import os
from pathlib import Path

import pytest

from mmscformer.det import CheckedCocoDataset, dataset, sample_cache
from mmscformer.errors import DataError

from ..user_data import scenes


@pytest.fixture
def readings(monkeypatch):
    """Counts how often the labels are read. Every file counts as large."""
    monkeypatch.setattr(sample_cache, "MIN_FILE_BYTES", 0)
    scenes.write_instances(lambda coco: coco["annotations"][0].pop("area"))
    for path in Path().rglob("*.*"):
        os.utime(path, (1e9, 1e9))
    calls = []
    read_coco = dataset.read_coco
    monkeypatch.setattr(dataset, "read_coco", lambda *args: calls.append(1) or read_coco(*args))
    return calls


def build(**options):
    files = dict(ann_file="labels.json", data_prefix=dict(img="images"))
    built = CheckedCocoDataset(**files, metainfo=dict(classes=scenes.CLASSES), **options)
    samples = [built.get_data_info(index) for index in range(len(built))]
    return samples, built.files_digest, built.cat_ids, built.notes


def test_it_is_read_once(readings):
    first = build()
    assert "area" in first[-1][0]
    assert build() == first
    assert len(readings) == 1
    assert len(build(indices=2)[0]) == 2


def test_a_changed_label_counts(readings):
    build()
    coco = json.loads(Path("labels.json").read_text())
    coco["annotations"][0]["category_id"] = 3
    Path("labels.json").write_text(json.dumps(coco))
    os.utime("labels.json", (1e9, 1e9))
    assert build()[0][0]["instances"][0]["bbox_label"] == 2


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"no image")])
def test_a_damaged_image_is_still_found(readings, damage):
    build()
    damage(Path("images/scene_2.jpg"))
    with pytest.raises(DataError, match="scene_2"):
        build()


def test_a_truncated_cache_is_ignored(readings):
    first = build()
    for file in Path("torch_home").rglob("mmscformer_checks/*"):
        os.truncate(file, file.stat().st_size - 10)
    assert build() == first
    assert len(readings) == 2
