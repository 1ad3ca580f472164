"""The tools as users start them: in several processes, and the toolboxes' own."""

import importlib
import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

import mmscformer

from ..helpers import REPO, assert_same_tensors, finish, free_port, run, saved, start, tiny_config

pytestmark = pytest.mark.process
TOOLS = REPO / "tools"
LOOPBACK = dict(PYTHON=sys.executable, MASTER_ADDR="127.0.0.1")


def write_config(task, shapes, options=None):
    """A config whose ranks each leave their final weights behind."""
    cfg = tiny_config(task, shapes, options)
    cfg.custom_imports.imports.append("tests.engine.faults")
    cfg.custom_hooks = [dict(type="SaveEachRank")]
    cfg.dump("tiny.py")
    return dict(PYTHONPATH=str(REPO), **LOOPBACK)


def assert_ranks_agree(output, metric):
    assert "Total batch: 4 (2 process(es)" in output and metric in output
    assert_same_tensors(saved("run/rank0.pt"), saved("run/rank1.pt"))


def test_detector_trains_and_tests_in_two_processes(shapes):
    env = write_config("det", shapes)
    command = ("tiny.py", 2, "--work-dir", "run")
    assert_ranks_agree(run(TOOLS / "dist_train.sh", *command, PORT=free_port(), **env), "segm_mAP")
    command = ("tiny.py", "run/epoch_2.pth", 2, "--out", "two ranks.json")
    run(TOOLS / "dist_test.sh", *command, PORT=free_port(), **env)
    # Three pictures over two ranks: the one that pads the second must not count.
    alone = mmscformer.test("tiny.py", "run/epoch_2.pth")
    assert json.loads(Path("two ranks.json").read_text()) == alone


def test_segmentor_trains_on_two_nodes(shapes):
    env = dict(write_config("seg", shapes), NNODES="2", PORT=free_port())
    command = (TOOLS / "dist_train.sh", "tiny.py", 1, "--work-dir", "run")
    nodes = [start(*command, NODE_RANK=rank, **env) for rank in "01"]
    assert_ranks_agree("".join(map(finish, nodes)), "mIoU")


def test_slurm_launcher(shapes, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\n[ "$3" = "node[1-2]" ] && printf "127.0.0.1\\n127.0.0.2\\n"\n')
    scontrol.chmod(0o755)
    env = write_config("seg", shapes)
    del env["MASTER_ADDR"]
    env.update(SLURM_NTASKS="2", SLURM_NODELIST="node[1-2]", MASTER_PORT=free_port())
    env["PATH"] = f"{tmp_path}:/usr/bin:/bin"
    command = (TOOLS / "train.py", "tiny.py", "--work-dir", "run", "--launcher", "slurm")
    tasks = [start(sys.executable, *command, SLURM_PROCID=rank, **env) for rank in "01"]
    assert_ranks_agree("".join(map(finish, tasks)), "mIoU")


def test_configs_train_under_the_toolboxes_own_tools(shapes):
    jobs = {}
    for task in ("det", "seg"):
        tiny_config(task, shapes).dump(f"{task}.py")
        tool = Path(importlib.import_module(f"mm{task}").__file__).parent / ".mim/tools/train.py"
        jobs[task] = start(sys.executable, tool, f"{task}.py", "--work-dir", task)
    assert "segm_mAP" in finish(jobs["det"]) and "mIoU" in finish(jobs["seg"])
    assert saved("det/epoch_2.pth")["meta"]["format_version"] == 1
    assert saved("seg/iter_6.pth")["meta"]["format_version"] == 1


def test_spawned_data_workers_have_the_ops(shapes):
    options = {
        "env_cfg.mp_cfg.mp_start_method": "spawn",
        "train_dataloader.num_workers": 1,
        "train_cfg.max_epochs": 1,
    }
    tiny_config("det", shapes, options).dump("tiny.py")
    assert "segm_mAP" in run(sys.executable, TOOLS / "train.py", "tiny.py")


def test_the_wheel_holds_the_configs_and_finds_them(tmp_path):
    junk = shutil.ignore_patterns(".*", "*.egg-info", "build", "data", "work_dirs", "tests")
    shutil.copytree(REPO, "source", ignore=junk)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "./source")
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
        names = set(archive.namelist())
    configs = {f"mmscformer/{path.relative_to(REPO)}" for path in REPO.glob("configs/**/*.py")}
    assert configs <= names
    assert {name.split("/")[0].split("-")[0] for name in names} == {"mmscformer"}
    script = "import mmscformer as m; print(m.load_config('fpn_scformer_s_40k_ade20k').filename)"
    output = run(sys.executable, "-c", script, PYTHONPATH=str(tmp_path / "site"))
    assert "site/mmscformer/configs/fpn_scformer_s_40k_ade20k.py" in output
