"""No score counts an image that the model has seen."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mmscformer
from mmscformer.checkpoint.trained_on import TrainedOn
from mmscformer.cli import main
from mmscformer.data.fingerprints import record_images, were_trained_on
from mmscformer.data.splits import in_split
from mmscformer.errors import DataError

from ..helpers import TINY_ARCH, saved
from ..inference.models import photo
from .test_planning import init
from .test_silent_faults import names_in

TINY = {
    "model.backbone.arch._delete_": True,
    "model.backbone.arch": TINY_ARCH,
    "model.backbone.init_cfg": None,
    "model.backbone.frozen_stages": -1,
    "model.backbone.norm_eval": False,
    "model.head.in_channels": 16 + 16,
    "train_cfg.max_iters": 1,
    "report": False,
}


def draw(seeds, folder="set"):
    """Draw unrelated images, of two classes."""
    for seed in seeds:
        path = Path(folder, "ab"[seed % 2], f"{seed}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo(48, 48, seed)).save(path)


def splits(**options):
    cfg, _ = init(mmscformer.ClassificationData(data="set"), size=64, **options)
    return cfg, names_in(cfg, "train"), names_in(cfg, "val")


def trained(cfg):
    return mmscformer.train(cfg, cfg_options=TINY).checkpoint_hook.last_ckpt


@pytest.mark.parametrize("seed", range(5))
def test_adding_images_moves_none_between_the_splits(seed):
    names = [f"{number}.jpg" for number in random.Random(seed).sample(range(10**6), 400)]
    holdout = dict(part="val", share=0.2, seed=seed, stable=True)
    is_held_out = in_split(names, holdout)
    assert 50 < sum(is_held_out) < 110
    assert in_split(names[:37], holdout) == is_held_out[:37]


def test_a_stored_config_keeps_its_split():
    """The expected names are from release 41d89d1."""
    names = [f"{number}.jpg" for number in range(20)]
    is_held_out = in_split(names, dict(part="val", share=0.2, seed=0, copies_together=True))
    assert np.flatnonzero(is_held_out).tolist() == [1, 2, 6, 16]


def test_a_config_and_a_new_init_agree_once_images_are_added():
    draw(range(30))
    cfg, train, val = splits()
    draw(range(30, 60))
    _, new_train, new_val = splits()
    assert train < new_train == names_in(cfg, "train")
    assert val < new_val


def test_a_continued_model_never_validates_on_what_it_trained_on():
    draw(range(20))
    cfg, train, _ = splits()
    checkpoint = trained(cfg)
    mmscformer.export(checkpoint, "slim.pth")
    draw(range(20, 40))
    for path in list(Path("set").rglob("*.png")):
        path.rename(path.with_name(f"new{path.name}"))
    for source in (checkpoint, "slim.pth"):
        _, _, val = splits(from_checkpoint=source, seed=1)
        assert val
        assert not {name.removeprefix("new") for name in val} & train


@pytest.mark.parametrize("seed", range(3))
def test_near_copies_and_frames_are_held_out_together(seed):
    draw(range(2))
    for number in range(20):
        image = Image.fromarray(photo(192, 192, 100 + number))
        letter = chr(ord("a") + number)
        image.save(f"set/a/{letter}_photo.png")
        image.resize((160, 160)).save(f"set/a/{letter}-small.jpg", quality=90)
        scene = photo(110, 96, 200 + number)
        for frame in range(3):
            Image.fromarray(scene[:, 2 * frame :][:, :96]).save(
                f"set/b/{letter.upper()}{frame}.png"
            )
    _, train, val = splits(seed=seed)
    assert len(val) > 5
    assert not {name[0] for name in train} & {name[0] for name in val}


def test_a_test_split_is_only_scored_when_asked_for(capsys):
    draw(range(20), "set/train")
    draw(range(20, 27), "set/test")
    shutil.copy("set/train/a/0.png", "set/test/a/copy.png")
    cfg, train, val = splits()
    assert train | val == {f"{seed}.png" for seed in range(20)}
    assert "0.png" in train
    mmscformer.load_config(cfg, TINY).dump("tiny.py")
    command = ["test", "tiny.py", trained("tiny.py")]
    draw(range(30, 41), "other")
    shutil.copytree("other", "new/train")
    shutil.copytree("set", "moved")
    for flags, count in [
        ([], len(val)),
        (["--split", "test"], 7),
        (["--split", "train"], len(train)),
        (["--data", "other"], 11),
        (["--data-root", "new"], 11),
        (["--data-root", "moved"], len(val)),
    ]:
        capsys.readouterr()
        assert main([*command, *flags]) == 0
        assert f"Scored {count} images." in capsys.readouterr().out, flags
    with pytest.raises(DataError, match="no labelled val split"):
        mmscformer.test(*command[1:], data="other", split="val")


def export_again(source="set", target="again"):
    """Resize, compress and rename every image, as a labelling service does."""
    for number, path in enumerate(sorted(Path(source).rglob("*.png"))):
        copy = Path(target, path.parent.name, f"copy{number}of{path.stem}.jpg")
        copy.parent.mkdir(parents=True, exist_ok=True)
        Image.open(path).resize((80, 64)).save(copy, quality=80)


def test_no_file_of_a_model_scores_its_training_images_in_any_form(capsys):
    draw(range(20))
    cfg, train, val = splits()
    checkpoint = trained(cfg)
    for name in ("slim.pth", "model.onnx", "backbone.safetensors"):
        mmscformer.export(checkpoint, name)
    mmscformer.load_config(cfg, TINY).dump("tiny.py")
    export_again()
    shutil.rmtree("set")
    for model in (checkpoint, "slim.pth", "model.onnx"):
        mmscformer.test("tiny.py", model, data="again")
        assert f"Scored {len(val)} images." in capsys.readouterr().out, model

    Path("again").rename("set")
    for source in (checkpoint, "backbone.safetensors"):
        cfg, _, held_out = splits(from_checkpoint=source, seed=1)
        assert held_out
        assert not {name.partition("of")[2].replace("jpg", "png") for name in held_out} & train

    # The next model remembers what its backbone has seen.
    shutil.rmtree("set")
    draw(range(40, 50))
    cfg, _, _ = splits(from_checkpoint="backbone.safetensors")
    runner = mmscformer.train(cfg, work_dir="next", cfg_options={"train_cfg.max_iters": 1})
    draw(range(20), "old")
    mmscformer.test(cfg, runner.checkpoint_hook.last_ckpt, data="old")
    assert f"Scored {len(val)} images." in capsys.readouterr().out


def test_a_config_with_another_split_does_not_score_training_images(capsys):
    draw(range(20))
    cfg, train, _ = splits()
    checkpoint = trained(cfg)
    draw(range(20, 50))
    cfg, _, val = splits(seed=1)
    assert val & train
    earlier = saved(checkpoint)  # As an earlier release wrote it.
    del earlier["meta"]["trained_on_hashes"], earlier["meta"]["validated_on"]
    torch.save(earlier, "earlier.pth")
    mmscformer.test(cfg, checkpoint, cfg_options=TINY)
    assert f"Scored {len(val - train)} images." in capsys.readouterr().out
    cfg.train_dataloader = cfg.train_cfg = cfg.optim_wrapper = cfg.param_scheduler = None
    mmscformer.test(cfg, "earlier.pth", cfg_options={k: v for k, v in TINY.items() if "model" in k})
    assert f"Scored {len(val - train)} images." in capsys.readouterr().out


def test_a_large_record_finds_copies_and_nothing_else():
    draw(range(40))
    paths = sorted(map(str, Path("set").rglob("*.png")))
    others = np.random.default_rng(0).bytes(16 * 150_000)
    unrelated = TrainedOn(
        frozenset([0]), tuple(others[i : i + 16] for i in range(0, len(others), 16))
    )
    record = TrainedOn.from_meta((unrelated | record_images(paths[:20])).to_meta())
    export_again()
    copies = sorted(map(str, Path("again").rglob("*.jpg")))
    assert were_trained_on(record, copies) == [True] * 20 + [False] * 20


def test_roboflows_flipped_copies_are_known_by_their_name():
    def save(name, pixels):
        Image.fromarray(pixels).save(name)
        return name

    record = record_images([save(f"{n}_jpg.rf.a.jpg", photo(48, 48, n)) for n in (0, 1)])
    again = [
        save("0_jpg.rf.b.png", photo(48, 48, 0)),
        save("1_jpg.rf.b.jpg", photo(48, 48, 1)[::-1]),
    ]
    unrelated = [save(f"{n}_jpg.rf.c.jpg", photo(48, 48, n + 10)) for n in (0, 1)]
    assert were_trained_on(record, again) == [True, True]
    assert were_trained_on(record, unrelated) == [False, False]


def test_new_images_of_a_scene_that_repeats_can_still_be_scored(log):
    paths = [f"{number}.png" for number in range(20)]
    for number, path in enumerate(paths):
        pixels = photo(200, 200).copy()
        pixels[10 * number, :3] = 255
        Image.fromarray(pixels).save(path)
    assert were_trained_on(record_images(paths[:12]), paths[10:]) == [True] * 2 + [False] * 8
    assert "unchanged files" in log()
