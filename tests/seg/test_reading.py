from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope
from mmseg.datasets import ADE20KDataset
from mmseg.evaluation import IoUMetric
from PIL import Image

from mmscformer.errors import ConfigError, DataError
from mmscformer.seg.dataset import CheckedADE20KDataset, CheckedSegDataset

from ..helpers import config
from ..user_data import scenes

CLASSES = ["background", *scenes.CLASSES]
PALETTE = np.array(scenes.PALETTE, np.uint8)


@pytest.fixture(autouse=True)
def _mmseg_scope():
    with DefaultScope.overwrite_default_scope("mmseg"):
        yield


def dataset(classes=CLASSES, **options):
    return CheckedSegDataset(
        data_prefix=dict(img_path="images", seg_map_path="masks"),
        metainfo=dict(classes=classes),
        pipeline=[
            dict(type=name) for name in ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs")
        ],
        **options,
    )


def assert_reads_as(expected=scenes.label_map, images=(0, 1, 2), **options):
    data = dataset(**options)
    metric = IoUMetric()
    metric.dataset_meta = data.metainfo
    assert len(data) == len(images)
    for index, image in enumerate(images):
        sample, labels = data[index], torch.tensor(expected(image)).long()[None]
        assert sample["inputs"].shape[1:] == labels.shape[1:]
        assert torch.equal(sample["data_samples"].gt_sem_seg.data, labels)
        truth = sample["data_samples"].gt_sem_seg.to_dict()
        metric.process({}, [dict(gt_sem_seg=truth, pred_sem_seg=dict(data=labels))])
    assert metric.evaluate(len(data))["mIoU"] == 100


def with_palette(labels, palette=PALETTE):
    image = Image.fromarray(labels)
    image.putpalette(palette.tobytes())
    return image


def rename(template, pattern="*/*"):
    for path in list(Path().glob(pattern)):
        path.rename(path.with_name(template.format(path.stem, path.suffix.upper())))


def mixed_extensions():
    Path("images/scene_2.jpg").rename("images/scene_2.jpeg")
    Path("images/scene_3.jpg").unlink()
    scenes.scene(2).save("images/scene_3.png")


def hidden_files():
    for name in (".DS_Store", "._scene_1.jpg", "._scene_1.png", "Thumbs.db"):
        for folder in ("images", "masks"):
            Path(folder, name).write_bytes(b"\0\5")


def in_subfolders():
    for path in list(Path().glob("*/*")):
        (path.parent / path.stem).mkdir()
        path.rename(path.parent / path.stem / f"frame{path.suffix}")


def second_mask(change):
    return lambda: Image.fromarray(change(scenes.label_map(1))).save("masks/scene_2.png")


def jpeg_masks(suffix):
    for image, path in enumerate(sorted(Path("masks").iterdir())):
        path.unlink()
        Image.fromarray(scenes.label_map(image)).save(path.with_suffix(suffix), "JPEG")


ENCODINGS = {
    "clean": Image.fromarray,
    "palette_png": with_palette,
    "grey_as_rgb": lambda labels: Image.fromarray(labels).convert("RGB"),
    "grey_as_rgba": lambda labels: Image.fromarray(labels).convert("RGBA"),
    "grey_with_alpha": lambda labels: Image.fromarray(labels).convert("LA"),
    "16_bit": lambda labels: Image.fromarray(labels.astype(np.uint16)),
}
LAYOUTS = {
    "plain": lambda: None,
    "upper_case_extensions": lambda: rename("{}{}"),
    "mixed_extensions": mixed_extensions,
    "hidden_files": hidden_files,
    "exif_rotated": lambda: scenes.save_with_orientation(
        scenes.scene(0).transpose(Image.Transpose.ROTATE_90), "images/scene_1.jpg"
    ),
    "mask_endings": lambda: rename("{}_mask.png", "masks/*"),
    "image_extension_kept": lambda: rename("{}.jpg.png", "masks/*"),
    "subfolders": in_subfolders,
}
REFUSED = {
    "rgb_colour": (
        lambda: scenes.write_semantic(lambda m: Image.fromarray(PALETTE[m])),
        r"colour masks.*--palette",
    ),
    "16_bit_beyond_255": (
        second_mask(lambda m: np.where(m == 1, 257, m.astype(np.uint16))),
        r"scene_2\.png \(label 257",
    ),
    "mask_size_differs": (
        second_mask(lambda m: m[::2, ::2]),
        r"scene_2\.png \(image 56x80, labels 28x40",
    ),
    "missing_mask": (lambda: Path("masks/scene_2.png").unlink(), r"have no mask: scene_2"),
    "label_beyond_classes": (
        second_mask(lambda m: np.where(m == 1, 7, m)),
        r"scene_2\.png \(label 7, with 4 classes",
    ),
    "jpeg_mask": (lambda: jpeg_masks(".jpg"), r"lossy format such as JPEG"),
    "jpeg_named_png": (lambda: jpeg_masks(".png"), r"lossy format such as JPEG"),
    "two_images_one_name": (
        lambda: scenes.scene(0).save("images/scene_1.png"),
        r"scene_1\.jpg or scene_1\.png",
    ),
    "exif_ignored": (
        lambda: scenes.save_with_orientation(scenes.scene(0), "images/scene_1.jpg"),
        r"EXIF rotation.*scene_1\.jpg",
    ),
    "0_255_for_four_classes": (
        lambda: scenes.write_semantic(lambda m: Image.fromarray((m > 0) * np.uint8(255))),
        r"255 may be a class",
    ),
    "all_background": (
        lambda: scenes.write_semantic(lambda m: Image.fromarray(m * 0)),
        r"fewer than two classes",
    ),
    "no_images": (lambda: rename("{}.raw", "images/*"), r"no images.*images has no .*\.jpg"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_unambiguous_quirks_are_repaired(encoding, layout):
    scenes.write_semantic(ENCODINGS[encoding])
    LAYOUTS[layout]()
    assert_reads_as()


@pytest.mark.parametrize("name", REFUSED)
def test_ambiguous_or_broken_folders_are_refused_by_name(name):
    scenes.write_semantic()
    quirk, message = REFUSED[name]
    quirk()
    with pytest.raises(DataError, match=message):
        dataset()


@pytest.mark.parametrize("mode", ["L", "1", "RGB"])
def test_0_255_masks_of_two_classes_are_0_and_1(mode):
    scenes.write_semantic(lambda m: Image.fromarray((m > 0) * np.uint8(255)).convert(mode))
    assert_reads_as(lambda image: scenes.label_map(image) > 0, classes=["background", "shape"])


def test_a_class_written_as_both_1_and_255_is_refused():
    scenes.write_semantic(lambda m: Image.fromarray(m > 0))
    second_mask(lambda m: (m > 0) * np.uint8(255))()
    with pytest.raises(DataError, match="255 may be a class"):
        dataset(["background", "shape"])


def test_255_beside_other_labels_is_ignored():
    def banded(labels):
        labels[:2] = 255
        return labels

    scenes.write_semantic(lambda labels: Image.fromarray(banded(labels)))
    assert_reads_as(lambda image: banded(scenes.label_map(image)))


def test_colours_and_values_name_the_classes():
    scenes.write_semantic(lambda m: Image.fromarray(PALETTE[m]))
    assert_reads_as(colours=scenes.PALETTE)
    with pytest.raises(DataError, match=r"not in the palette: scene_1\.png \(50,90,220\)"):
        dataset(colours=[*scenes.PALETTE[:3], [1, 2, 3]])
    scenes.write_semantic(lambda m: Image.fromarray(m * 85))
    assert_reads_as(values=[0, 85, 170, 255])
    with pytest.raises(ConfigError, match="each of the 4 classes"):
        dataset(values=[0, 85, 85, 255])


def test_palettes_that_differ_between_files_need_the_colours():
    scenes.write_semantic(with_palette)
    with_palette(3 - scenes.label_map(1), PALETTE[::-1]).save("masks/scene_2.png")
    with pytest.raises(DataError, match="different colours"):
        dataset()
    assert_reads_as(colours=scenes.PALETTE)


def test_a_mask_without_an_image_is_reported(log):
    scenes.write_semantic()
    Path("images/scene_2.jpg").unlink()
    assert_reads_as(images=(0, 2))
    assert "masks that have no image: scene_2.png" in log()


def test_a_bad_mask_that_the_quick_check_did_not_open_is_named_when_loaded(monkeypatch):
    monkeypatch.setattr("mmscformer.seg.dataset._MASKS_OPENED_AT_START", 1)
    scenes.write_semantic()
    REFUSED["label_beyond_classes"][0]()
    with pytest.raises(DataError, match=r"scene_2\.png.*label 7"):
        dataset()[1]
    with pytest.raises(DataError, match="label 7"):
        dataset(test_mode=True)
    assert_reads_as(images=(0, 2), skip_bad=True)


@pytest.mark.parametrize("split", ["train", "val"])
def test_clean_ade20k_gives_the_same_samples_as_mmseg(shared_data, split):
    cfg = config("fpn_scformer_l_40k_ade20k", data_root=shared_data / "ade/ADEChallengeData2016")
    settings = {
        k: v for k, v in cfg[f"{split}_dataloader"].dataset.items() if k not in ("type", "_scope_")
    }
    ours, stock = CheckedADE20KDataset(**settings), ADE20KDataset(**settings)
    assert len(ours) == len(stock)
    assert ours.metainfo == stock.metainfo
    for index in range(len(stock)):
        samples = []
        for data in (ours, stock):
            np.random.seed(index)
            samples.append(data[index])
        assert torch.equal(*(sample["inputs"] for sample in samples))
        assert torch.equal(*(sample["data_samples"].gt_sem_seg.data for sample in samples))


def test_255_in_place_of_the_last_class_is_refused():
    scenes.write_semantic(lambda m: Image.fromarray(np.where(m == 3, np.uint8(255), m)))
    with pytest.raises(DataError, match="255 may be a class"):
        dataset()
    assert_reads_as(values=[0, 1, 2, 255])


def test_a_colour_mask_that_was_saved_as_grey_is_still_read_by_colour():
    scenes.write_semantic(lambda m: Image.fromarray(m > 0))
    colours = [[255, 255, 255], [255, 0, 0], [0, 0, 0]]
    assert_reads_as(
        lambda i: 2 * (scenes.label_map(i) == 0), classes=["a", "b", "c"], colours=colours
    )
