"""Classes and splits that files list."""

from pathlib import Path

import pytest
from PIL import Image

import mmscformer
from mmscformer.errors import DataError

from ..det.exports import put
from ..inference.models import photo
from ..user_data.test_planning import init
from ..user_data.test_silent_faults import built


def draw(*names):
    for seed, name in enumerate(names):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo(40, 40, seed)).save(f"set/{name}")


def read_back():
    cfg, _ = init(mmscformer.ClassificationData(data="set"))
    splits = []
    for dataset in (built(cfg, "train"), built(cfg, "val")):
        samples = map(dataset.get_data_info, range(len(dataset)))
        splits.append({Path(s["img_path"]).stem: cfg.classes[s["gt_label"]] for s in samples})
    return splits


EXPECTED = [{"a": "cup", "b": "plate"}, {"c": "plate"}]


def test_roboflows_one_hot_tables():
    draw("train/a.png", "train/b.png", "valid/c.png")
    put("set/train/_classes.csv", "filename, cup, plate\na.png, 1, 0\nb.png, 0, 1\n")
    put("set/valid/_classes.csv", "filename, cup, plate\nc.png, 0, 1\n")
    assert read_back() == EXPECTED


@pytest.mark.parametrize("separator", ",;\t")
def test_one_table_with_ids_and_splits(separator):
    draw("images/a.png", "images/b.png", "images/c.png")
    text = "\ufeffid,label,split\r\na,cup,train\r\nb,plate,train\r\nc,plate,val\r\n"
    put("set/labels.csv", text.replace(",", separator))
    assert read_back() == EXPECTED


def test_lists_split_class_folders():
    draw("cup/a.png", "plate/b.png", "plate/c.png")
    put("set/train.txt", "cup/a.png\nplate/b.png")
    put("set/val.txt", "plate/c.png")
    assert read_back() == EXPECTED


def test_splits_are_no_classes():
    draw("train/a.png", "valid/b.png", "test/c.png")
    with pytest.raises(DataError, match="holds the splits"):
        read_back()


def test_an_image_with_two_classes_is_refused():
    draw("a.png", "b.png", "c.png")
    put("set/_classes.csv", "filename,cup,plate\na.png,1,0\nb.png,0,1\nc.png,1,1\n")
    with pytest.raises(DataError, match=r"several.*line 4"):
        read_back()


def test_columns_are_found_by_their_values_below_a_title():
    draw("train_images/a.png", "train_images/b.png", "train_images/c.png", "test_images/d.png")
    rows = [
        "Grades,,",
        "",
        "id_code,diagnosis,is_valid",
        "a,cup,False",
        "b,plate,False",
        "c,plate,True",
    ]
    put("set/labels.csv", "\n".join(rows))
    assert read_back() == EXPECTED


def test_a_table_of_other_things_leaves_the_folders_as_classes():
    draw("cup/a.png", "plate/b.png", "plate/c.png")
    put("set/sources.csv", "file,source,split\na.png,web,train\nb.png,web,train\nc.png,phone,val")
    assert read_back() == EXPECTED


@pytest.mark.parametrize(
    ("names", "table", "message"),
    [
        ("images_1/a images_2/b", "image,dx,sex\na,mel,m\nb,nv,f", "dx, sex"),
        ("train/cat.1 test1/1", "", "holds the splits"),
        ("colour/x/a colour/y/b grey/x/a grey/y/b", "", "could be colour, grey"),
        ("x/a x/a_mask y/b", "", "is the mask of"),
        ("train/x/a train/y/b train_extra/x/c", "", "train and train_extra"),
    ],
)
def test_folders_that_are_no_classes_are_refused(names, table, message):
    draw(*(f"{name}.png" for name in names.split()))
    put("set/table.csv", table)
    with pytest.raises(DataError, match=message):
        read_back()
