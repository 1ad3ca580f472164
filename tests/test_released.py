"""What has been released keeps working. The lists in tests/data only ever grow."""

import argparse
import importlib
import inspect
from functools import reduce
from pathlib import Path

import pytest
import torch

import mmscformer
from mmscformer.aliases.table import ALIASES
from mmscformer.cli import build_parser
from mmscformer.errors import CheckpointError, ConfigError

from .engine.toy import ToyModel, toy_config
from .helpers import REPO, TEST_DATA, TINY_ARCH, assert_same_tensors, saved
from .user_data import scenes

Kind = inspect.Parameter


def listed(name):
    lines = (TEST_DATA / f"released_{name}.txt").read_text().splitlines()
    return dict(line.split(":") for line in lines)


def call_faults(function, arguments):
    """How a call with these arguments, those before '*' by position, would now go wrong."""
    now = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    now = now[1:] if function.__name__ == "save_checkpoint" else now  # Its self is `runner`.
    named = [p for p in now if p.kind not in (Kind.VAR_POSITIONAL, Kind.VAR_KEYWORD)]
    by_position, _, by_name = (part.split() for part in arguments.partition("*"))
    places = [p.name for p in now if p.kind is Kind.POSITIONAL_OR_KEYWORD]
    passes_on = {p.kind for p in now}
    faults = [p.name for p in named if p.default is p.empty and p.name not in by_position + by_name]
    count = len(places) if Kind.VAR_POSITIONAL in passes_on else len(by_position)
    faults += [] if places[:count] == by_position[:count] else ["the order"]
    if Kind.VAR_KEYWORD not in passes_on:
        faults += [name for name in by_name if name not in [p.name for p in named]]
    return faults


def test_every_released_name_imports_and_takes_its_arguments():
    faults = {}
    for path, entries in listed("names").items():
        module = importlib.import_module(path)
        for entry in entries.replace(", ", ",").strip().split(","):
            name, has_arguments, arguments = entry.removesuffix(")").partition("(")
            found = reduce(getattr, name.split("."), module) if name else module
            if has_arguments:
                faults[f"{path}.{name}"] = call_faults(found, arguments)
    assert len(faults) > 400 and {name: how for name, how in faults.items() if how} == {}


@pytest.mark.parametrize(("old", "new"), ALIASES.items())
def test_an_alias_gives_the_thing_itself(old, new):
    def resolve(path):
        module, _, name = path.partition(":")
        found = importlib.import_module(f"mmscformer.{module}".removesuffix("."))
        return getattr(found, name) if name else found

    assert resolve(old) is resolve(new)
    assert ":" in old or reduce(getattr, old.split("."), mmscformer) is resolve(new)


def test_an_unknown_name_is_still_unknown():
    assert not hasattr(mmscformer, "job") and not hasattr(mmscformer.jobs, "tests")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("mmscformer.engine.configs")


def test_every_released_flag_and_config_is_there():
    for command, flags in listed("flags").items():
        parser = build_parser()
        for word in command.split()[1:]:
            (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
            parser = commands.choices[word]
        assert set(flags.split()) <= set(parser._option_string_actions), command
    names = (TEST_DATA / "released_configs.txt").read_text().split()
    assert [name for name in names if not (REPO / "configs" / name).is_file()] == []


def test_the_old_init_functions_take_every_old_argument():
    shared = dict(train_images="images", val_images=None, arch="xs", device="cpu", seed=3)
    shared |= dict(force=True, ignore_exif=True, skip_bad=True)
    switches = dict.fromkeys(["boxes_from_masks", "crowd_as_objects", "skip_other_classes"], True)
    scenes.write_instances()
    files = dict(train_ann="labels.json", val_ann=None, masks=False, classes=None)
    cfg = mmscformer.load_config(mmscformer.init_detector("a.py", **files | shared | switches).path)
    assert (cfg.model.type, cfg.model.backbone.arch, cfg.randomness.seed) == ("FasterRCNN", "xs", 3)
    assert all(cfg.val_dataloader.dataset[name] for name in [*switches, "ignore_exif", "skip_bad"])

    scenes.write_semantic()
    files = dict(train_masks="masks", val_masks=None, classes=list("abcd"), colours=None)
    files |= dict(values=[3, 2, 1, 0], reduce_zero_label=False)
    cfg = mmscformer.load_config(mmscformer.init_segmentor("b.py", **files | shared).path)
    assert (cfg.classes, cfg.val_dataloader.dataset["values"]) == (list("abcd"), [3, 2, 1, 0])


def test_the_old_functions_on_a_checkpoints_dict():
    from mmscformer.data.config_text import check_target
    from mmscformer.engine.loading import check_classes, fitting_state, recorded_classes

    from mmscformer.engine.checkpoint_folder import is_resumable, newest_whole, outlines
    from mmscformer.engine.schedule import restore_optimizer
    from mmscformer.engine.start import check_resumable
    from mmscformer.weights.backbone import check_recorded_arch, fill_backbone

    runner = mmscformer.train(toy_config())
    contents = saved("run/iter_6.pth")
    assert newest_whole(Path("run")) == Path("run/iter_12.pth")
    assert outlines(Path("run"))[Path("run/iter_3.pth")]["meta"]["iter"] == 3
    assert is_resumable(contents) and recorded_classes(contents) == ["low", "high"]
    assert_same_tensors(fitting_state(ToyModel(), contents, "it"), contents["state_dict"])
    restore_optimizer(runner, contents, "it", True)
    assert runner.optim_wrapper.state_dict()["state"][0]["step"] == 6
    source, backbone = (mmscformer.SCFormer(TINY_ARCH) for _ in range(2))
    assert fill_backbone(backbone, source.state_dict(), "it") == len(source.state_dict())
    assert torch.equal(backbone.stem[0].conv.weight, source.stem[0].conv.weight)
    for refused in (
        lambda: check_classes(contents, ["high", "low"], "it"),
        lambda: check_resumable(source.state_dict(), "it"),
        lambda: check_recorded_arch({"meta": {"arch": {"pool_sizes": 1}}}, {"pool_sizes": 2}, "it"),
    ):
        with pytest.raises(CheckpointError, match=r"^it "):
            refused()
    Path("mine.py").touch()
    with pytest.raises(ConfigError, match="--force"):
        check_target("mine.py", False)
