"""A CSV file is read by what it says, and one that can be read in two ways is refused."""

import re
import shlex
from pathlib import Path

import pytest

import mmscformer
from mmscformer.cli import main
from mmscformer.errors import ConfigError, DataError

from ..cls.test_listed_classes import draw
from ..det.exports import put
from ..det.test_exports import notes_of, objects_of, read
from .test_planning import init
from .test_silent_faults import built, names_in, notes_on

NAMES = "abcdef"
BOX = [4, 6, 20, 22]


def table(header, row, images=NAMES):
    """Write set/labels.csv. ``row`` gives an image's rows, from its position."""
    draw(*(f"images/{name}.png" for name in NAMES))
    lines = [header]
    for number, name in enumerate(images):
        lines += [f"{name}.png,{line}" for line in row(number).split("|")]
    put("set/labels.csv", "\n".join(lines))


def data(task, **options):
    if task == "boxes":
        return mmscformer.DetectionData(data="set", masks=False, **options)
    return mmscformer.ClassificationData(data="set", **options)


def labelled(task, title, values):
    box = (",xmin,ymin,xmax,ymax", ",4,6,24,28") if task == "boxes" else ("", "")
    table(f"file,label{box[0]},{title}", lambda i: f"{('cup', 'pot')[i % 2]}{box[1]},{values[i]}")


@pytest.mark.parametrize("task", ["boxes", "classes"])
@pytest.mark.parametrize(
    ("title", "val", "train"),
    [
        ("eval", "val", "train"),
        ("Usage", "Validation set", "TRAINING"),
        ("fold", "holdout", "train"),
        ("Teil", "dev", "train"),
        ("is_valid", "1", "0"),
        ("isVal", "True", "False"),
        ("validation", "yes", ""),
        ("is_training_image", "0.0", "1.0"),
        ("is_train,is_val", "0,1", "1,0"),
    ],
)
def test_a_split_column_counts_under_any_title(task, title, val, train):
    labelled(task, title, [val] * 2 + [train] * 4)
    cfg, _ = init(data(task))
    assert names_in(cfg, "val") == {"a.png", "b.png"}
    assert names_in(cfg, "train") == {"c.png", "d.png", "e.png", "f.png"}


@pytest.mark.parametrize("task", ["boxes", "classes"])
def test_rows_of_another_part_are_reported_and_not_pooled(task):
    labelled(task, "split", ["spare", "spare", *["train"] * 4])
    assert "a.png" in notes_on(data(task))
    cfg = mmscformer.load_config("mine.py")
    assert names_in(cfg, "train") | names_in(cfg, "val") == {f"{name}.png" for name in "cdef"}


@pytest.mark.parametrize("task", ["boxes", "classes"])
@pytest.mark.parametrize(
    ("title", "values"),
    [
        ("split", "001122"),
        ("is_valid", "111110"),
        ("is_valid", "?10000"),
        ("old,new", ["val,train", "train,val", *["train,train"] * 4]),
    ],
)
def test_a_doubtful_split_is_refused_and_a_flag_settles_it(task, title, values, capsys):
    labelled(task, title, values)
    command = ["init", task, "--data", "set", "-o", "c.py", "--no-timing"]
    assert main(command) == 1
    flag = re.findall(r"--columns \S+=\w+", capsys.readouterr().err)[-1]
    assert main([*command, *shlex.split(flag)]) == 0
    cfg = mmscformer.load_config("c.py")
    assert len(names_in(cfg, "train") | names_in(cfg, "val")) == 6


def test_a_class_may_be_a_train():
    table("file,bus,train", lambda i: ("1,0", "0,1")[i % 2])
    assert init(data("classes"))[0].classes == ["bus", "train"]
    table("file,kind", lambda i: ("bus", "car", "train")[i % 3])
    assert init(data("classes"))[0].classes == ["bus", "car", "train"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("x0,y0,x1,y1,w,h", "4,6,24,28,20,22"),
        ("width,height,x0,y0,x1,y1", "40,40,4,6,24,28"),
        ("x1,y1,x2,y2,width,height", "4,6,24,28,20,22"),
        ("bbox_x,bbox_y,bbox_width,bbox_height,width,height", "4,6,20,22,40,40"),
        ("cx,cy,w,h", "14,17,20,22"),
    ],
)
def test_a_box_under_any_titles(header, cells):
    table(f"file,class,{header}", lambda i: f"cup,{cells}", "a")
    assert objects_of(read()) == [(0, "cup", BOX)]


def test_columns_that_the_user_names():
    table("Bild,Art,x,y,w,h", lambda i: "cup,14,17,20,22", "a")
    columns = {"class": "art", "xcenter": "x", "ycenter": "y"}
    assert objects_of(read(columns=columns)) == [(0, "cup", BOX)]
    with pytest.raises(DataError, match="'Sorte'"):
        read(columns={"class": "Sorte"})
    with pytest.raises(ConfigError, match="klasse"):
        read(columns={"klasse": "Art"})


@pytest.mark.parametrize(
    ("titles", "row", "classes"),
    [
        ("species", lambda i: f"{i % 2}|2", ["0", "1", "2"]),
        ("source", lambda i: f"farm{i % 2}|farm{i % 2}", ["farm0", "farm1"]),
        ("label,category", lambda i: f"cup,dish|pot,{'ab'[i % 2]}", ["cup", "pot"]),
    ],
)
def test_a_doubtful_class_column_is_refused(titles, row, classes):
    boxes = "4,6,24,28", "9,9,30,30"
    rows = lambda i: "|".join(map(",".join, zip(boxes, row(i).split("|"), strict=True)))  # noqa: E731
    table(f"file,xmin,ymin,xmax,ymax,{titles}", rows)
    title = titles.split(",")[0]
    with pytest.raises(DataError, match=f"--columns class={title}"):
        init(data("boxes"))
    assert init(data("boxes", columns={"class": "none"}))[0].classes == ["object"]
    cfg, _ = init(data("boxes", columns={"class": title}))
    assert cfg.classes == classes
    del cfg.train_dataloader.dataset["columns"]  # As in a config of an earlier release.
    assert len(built(cfg)) > 1


def test_four_corners_are_not_taken_for_two():
    table("file,class,x1,y1,x2,y2,x3,y3,x4,y4", lambda i: "cup,4,6,24,7,24,28,4,28", "a")
    with pytest.raises(DataError, match="--columns"):
        read()
    assert objects_of(read(columns=dict(xmax="x3", ymax="y3"))) == [(0, "cup", BOX)]


def test_an_object_counts_once_in_a_table():
    table("file,class,x,y,w,h", lambda i: "cup,4,6,20,22|cup,4,6,20,22", "a")
    assert objects_of(read()) == [(0, "cup", BOX)]
    table("file,class,x,y,w,h,rad_id", lambda i: "cup,5,5,20,20,R1|cup,4,6,20,22,R2", "a")
    with pytest.raises(DataError, match="--columns annotator=rad_id"):
        read()
    labels = read(columns=dict(annotator="rad_id"))
    assert objects_of(labels) == [(0, "cup", BOX)]
    assert "line 2" in notes_of(labels)


@pytest.mark.parametrize("space", ["\u00a0", "\u2009", "\u3000", "  ", " \u200b"])
def test_names_that_differ_by_a_kind_of_space_are_one_class(space):
    table("file,class,x,y,w,h", lambda i: f"tea{(' ', space)[i % 2]}cup,4,6,20,22")
    assert read().classes == ["tea cup"]


def class_folders(header, row, file="extra.csv", count=6, splits=("",) * 6):
    names = [f"{splits[i]}{('cup', 'pot')[i % 2]}/{name}.png" for i, name in enumerate(NAMES)]
    draw(*names)
    rows = [f"{name},{row(number)}" for number, name in enumerate(names[:count])]
    put(f"set/{file}", "\n".join([header, *rows]))


@pytest.mark.parametrize("splits", [("",) * 6, ("val/",) * 2 + ("train/",) * 4])
@pytest.mark.parametrize(
    ("file", "header", "row", "count"),
    [
        ("credits.csv", "file,credit", lambda i: f"Agency {i % 3}", 6),
        ("credits.csv", "file,name,licence", lambda i: f"Agency {i % 3},CC0", 6),
        ("info.csv", "file,camera", lambda i: f"cam{i % 3}", 6),
        ("checked.csv", "file,label", lambda i: ("cup", "pot")[i % 2], 3),
    ],
)
def test_a_table_beside_class_folders_takes_nothing_from_them(file, header, row, count, splits):
    class_folders(header, row, file, count, splits)
    cfg, _ = init(data("classes"))
    assert cfg.classes == ["cup", "pot"]
    assert len(names_in(cfg, "train") | names_in(cfg, "val")) == 6


def test_a_table_that_contradicts_the_folders():
    class_folders("file,name", lambda i: f"n{i // 3}")
    with pytest.raises(DataError, match="--columns class=name"):
        init(data("classes"))
    assert init(data("classes", columns={"class": "none"}))[0].classes == ["cup", "pot"]
    assert init(data("classes", columns={"class": "name"}))[0].classes == ["n0", "n1"]
    class_folders("file,label", lambda i: f"n{i // 3}", count=5)
    notes = notes_on(data("classes"))
    assert "class=none" in notes
    assert "pot/f.png" in notes  # No table lists it.


def test_test_takes_the_same_flags_as_init(capsys):
    table("file,label", lambda i: ("cup", "pot")[i % 2])
    cfg, _ = init(data("classes"), arch="xxs", size=64)
    options = {"train_cfg.max_iters": 1, "report": False}
    checkpoint = mmscformer.train(cfg, cfg_options=options).checkpoint_hook.last_ckpt
    draw(*(f"more/{number}.png" for number in range(10)))
    rows = [f"{number}.png,{('cup', 'pot')[number % 2]},{number % 3}" for number in range(6, 10)]
    for number in range(6):  # They are the training images again.
        Path(f"set/more/{number}.png").unlink()
    put("set/more/t.csv", "\n".join(["file,label,split", *rows]))
    command = ["test", "mine.py", checkpoint, "--data", "set/more"]
    assert main(command) == 1
    assert main([*command, "--columns", "split=none"]) == 0
    assert "Scored 4 images" in capsys.readouterr().out


def labels_of(cfg, split):
    dataset = built(cfg, split)
    infos = map(dataset.get_data_info, range(len(dataset)))
    return {Path(info["img_path"]).stem: cfg.classes[info["gt_label"]] for info in infos}


def test_a_column_of_other_numbers_never_replaces_the_classes():
    table("id_code,fold,diagnosis,notes", lambda i: f"{i // 3},{i % 2},")
    cfg, _ = init(data("classes"))
    assert labels_of(cfg, "train") | labels_of(cfg, "val") == dict(
        zip(NAMES, "010101", strict=True)
    )
    table(
        "file,class_id,x,y,w,h,iscrowd,split",
        lambda i: f"{i},4,6,20,22,0,{('train', 'test')[i > 1]}",
    )
    assert [name for _, name, _ in objects_of(read(classes=["0", "1"]))] == ["0", "1"]


def test_one_table_may_agree_with_the_folders_while_another_adds_to_them():
    draw("Train/x/a.png", "Train/y/b.png", "Train/y/c.png", "Valid/d.png")
    put("set/Train.csv", "Path,ClassId\nTrain/x/a.png,x\nTrain/y/b.png,y")
    put("set/Valid.csv", "Path,ClassId\nValid/d.png,x")
    cfg, _ = init(data("classes"))
    assert (labels_of(cfg, "train"), labels_of(cfg, "val")) == (
        dict(a="x", b="y", c="y"),
        dict(d="x"),
    )


def test_files_named_by_their_split_win_over_a_column_of_origins():
    draw(*(f"images/{name}.png" for name in "abcd"))
    put("set/train.csv", "file,label,source\na.png,x,train2017\nb.png,y,val2017")
    put("set/val.csv", "file,label,source\nc.png,x,train2017\nd.png,y,val2017")
    assert names_in(init(data("classes"))[0], "val") == {"c.png", "d.png"}


def test_a_class_may_be_called_valid():
    table("file,expired,fake,valid", lambda i: ("1,0,0", "0,1,0", "0,0,1")[i % 3])
    assert init(data("classes"))[0].classes == ["expired", "fake", "valid"]
    table("file,cup,pot,valid", lambda i: f"{i % 2},{1 - i % 2},{int(i < 2)}")
    assert names_in(init(data("classes"))[0], "val") == {"a.png", "b.png"}


def test_other_words_for_training():
    labelled("boxes", "split", ["trainval", "train_val", "train_aug", "train", "test", "test"])
    assert len(read().images) == 4
