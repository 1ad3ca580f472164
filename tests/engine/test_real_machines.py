"""Runs on shared machines: concurrent runs, closed terminals, lost files and dead ranks."""

import os
import shutil
from pathlib import Path

import mmengine.device
import pytest
import torch
from PIL import Image

import mmscformer
from mmscformer import device
from mmscformer.device import trains_on_gpu
from mmscformer.errors import ConfigError, DataError
from mmscformer.pretraining.recipes import warm_start_config

from ..helpers import assert_same_tensors, saved, tiny_config
from .faults import fault, train_in_subprocess
from .toy import toy_config


@pytest.fixture
def data(shapes):
    """A copy of the shapes with old modification times."""
    for path in Path(shutil.copytree(shapes, "data")).rglob("*"):
        os.utime(path, (1e9, 1e9))
    return Path("data").absolute()


def with_hooks(cfg, *hooks):
    cfg.custom_imports.imports.append("tests.engine.faults")
    cfg.custom_hooks = list(hooks)
    return cfg


def test_a_second_run_in_the_work_directory_is_refused():
    mmscformer.train(toy_config(faults=[fault("start_a_second_run", 1)]))
    assert Path("refused").exists()


@pytest.mark.process
def test_the_lock_dies_with_its_process_though_a_worker_lingers():
    cfg = toy_config("iter", {"train_dataloader.num_workers": 1}, [fault("sigkill", 4)])
    assert train_in_subprocess(cfg) == -9
    assert mmscformer.train(toy_config(), resume=True).iter == 12


@pytest.mark.process
def test_a_closed_terminal_saves_the_run():
    cfg = toy_config("iter", {"train_dataloader.num_workers": 1}, [fault("close_terminal", 4)])
    assert train_in_subprocess(cfg) in (129, 120)  # The latter if Python cannot flush to it either.
    assert saved("run/stopped_iter_5.pth")["meta"]["iter"] == 5


@pytest.mark.process
@pytest.mark.parametrize(("action", "status"), [("crash", 1), ("sigkill", -9)])
def test_a_failed_rank_takes_the_others_with_it(action, status):
    faults = [fault(action, 2, rank=1), fault("wait_as_in_nccl", 2)]
    options = {"train_dataloader.num_workers": 1, "train_dataloader.dataset.ballast": 2**20}
    assert train_in_subprocess(toy_config("iter", options, faults), ranks=2) == [1, status]


@pytest.mark.parametrize(("split", "workers"), [("train", 0), ("train", 1), ("val", 1)])
def test_an_image_that_vanishes_costs_no_step(data, split, workers):
    options = {f"{split}_dataloader.num_workers": workers, "default_hooks.checkpoint.interval": 99}
    cfg = tiny_config("seg", data, options | {"train_cfg": dict(max_iters=9, val_interval=8)})
    mmscformer.train(cfg, work_dir="whole")
    image = data / f"images/{split}/0002.png"
    contents = image.read_bytes()
    deletion = dict(type="DeleteFile", path=str(image), iteration=1)
    with pytest.raises(DataError, match=r"0002\.png.*\n.*stopped_iter_\d\.pth.*--resume") as stop:
        mmscformer.train(with_hooks(cfg.copy(), deletion), work_dir="run")
    assert len(str(stop.value).splitlines()) == 2
    image.write_bytes(contents)
    mmscformer.train(cfg, work_dir="run", resume=True, cfg_options={"custom_hooks": []})
    assert_same_tensors(*(saved(f"{run}/iter_9.pth")["state_dict"] for run in ("run", "whole")))


@pytest.mark.process
@pytest.mark.parametrize("split", ["train", "val"])
def test_every_rank_saves_and_reports_one_ranks_lost_image(data, split):
    deletion = dict(type="DeleteFile", path=str(data / f"images/{split}/0002.png"), iteration=1)
    assert train_in_subprocess(
        with_hooks(tiny_config("seg", data), deletion), 2, work_dir="run"
    ) == [1, 1]
    message = Path("error0.txt").read_text()
    assert message == Path("error1.txt").read_text()
    assert "0002.png" in message
    assert next(Path("run").glob("stopped_iter_*.pth")).name in message


@pytest.mark.process
@pytest.mark.parametrize(("task", "files"), [("det", 15), ("seg", 33)])
def test_images_are_checked_by_one_rank_and_again_only_if_changed(data, task, files):
    """Nine images, six of them again for their hashes, and each mask's header and values."""

    def opened(ranks):
        hooks = dict(type="CountImagesOpened"), fault("sigterm", 0)
        train_in_subprocess(with_hooks(tiny_config(task, data), *hooks), ranks, restart=True)
        return [int(Path(f"opened{rank}.txt").read_text()) for rank in range(ranks)]

    Path("torch_home").touch()  # Nothing can be stored, as on nodes that share no home.
    assert opened(2) == [files, 0]
    Path("torch_home").unlink()
    assert (opened(1), opened(1)) == ([files], [0])
    truncated = data / "images/train/0003.png"
    truncated.write_bytes(truncated.read_bytes()[:200])
    os.utime(truncated, (1e9, 1e9))
    assert train_in_subprocess(tiny_config(task, data), restart=True) == 1
    assert "0003.png" in Path("error.txt").read_text()


@pytest.mark.parametrize("task", ["det", "seg"])
def test_resuming_warns_of_changed_labels_but_not_of_moved_ones(data, task, log):
    length = {"det": {"train_cfg.max_epochs": 1}, "seg": {"train_cfg.max_iters": 1}}[task]
    options = length | dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator"])
    mmscformer.train(tiny_config(task, data, options))
    moved = data.rename("moved")
    mmscformer.train(tiny_config(task, moved, options), resume=True)
    assert "data has changed" not in log()
    labels = (moved / "train.json").read_text().replace('"category_id": 1', '"category_id": 2', 1)
    (moved / "train.json").write_text(labels)
    Image.new("L", (64, 64), 1).save(moved / "labels/train/0001.png")
    mmscformer.train(tiny_config(task, moved, options), resume=True)
    assert "WARNING The training data has changed" in log()


@pytest.mark.parametrize(("found", "chosen"), [("mps", None), ("cuda", "cpu")])
def test_a_job_runs_on_the_chosen_device_and_never_on_mps_unasked(monkeypatch, found, chosen):
    monkeypatch.setattr(mmengine.device.utils, "DEVICE", found)
    runner = mmscformer.train(toy_config(), device=chosen)
    assert next(runner.model.parameters()).device == torch.device("cpu")
    assert mmscformer.test(toy_config(), "run/iter_12.pth", device=chosen)
    assert mmengine.device.get_device() == found
    assert "run_device" not in runner.config_copy.read_text()
    with device.use_device(chosen):
        assert not trains_on_gpu()
        assert warm_start_config({}, {}, None, None, 0).train_dataloader.num_workers == 0


@pytest.mark.parametrize("name", ["cuda:99", "gpu"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(ConfigError, match=f"Cannot use the device '{name}'"):
        mmscformer.train(toy_config(), device=name)
