"""The launchers as users run them: in several processes, and through the toolboxes' own tools."""

import importlib
import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

import mmscformer
from mmscformer.cli import build_parser
from mmscformer.cli.launch import process_count
from mmscformer.compat import start_up_file
from mmscformer.errors import ConfigError

from ..engine.faults import fault, run_in_subprocess, torchrun_variables
from ..engine.toy import toy_config
from ..helpers import REPO, assert_same_tensors, finish, free_port, run, saved, start, tiny_config

pytestmark = pytest.mark.process
TOOLS = REPO / "tools"
LOOPBACK = dict(PYTHON=sys.executable, MASTER_ADDR="127.0.0.1")


def write_config(cfg, *hooks):
    """Write tiny.py, with a hook that saves each rank's final weights."""
    cfg.custom_imports.imports.append("tests.engine.faults")
    cfg.custom_hooks = [dict(type="SaveEachRank"), *hooks]
    cfg.dump("tiny.py")


def assert_ranks_agree(output, metric):
    assert "Total batch: 4 (2 process(es)" in output
    assert metric in output
    assert_same_tensors(saved("run/rank0.pt"), saved("run/rank1.pt"))


def test_detector_trains_and_tests_in_two_processes(shapes):
    write_config(tiny_config("det", shapes))
    command = ["train", "tiny.py", "--work-dir", "run", "--launcher", "pytorch"]
    assert_ranks_agree(run_in_subprocess(command, torchrun_variables(2)), "segm_mAP")
    command = ["test", "tiny.py", "run/epoch_2.pth", "--out", "two.json", "--launcher", "pytorch"]
    run_in_subprocess(command, torchrun_variables(2))
    # Three images over two ranks: the image that pads the second rank must not be scored.
    assert json.loads(Path("two.json").read_text()) == mmscformer.test("tiny.py", "run/epoch_2.pth")


def test_the_scripts_train_on_two_nodes_and_test_in_two_processes():
    write_config(toy_config("iter", {"train_dataloader.batch_size": 2}))
    env = dict(LOOPBACK, PYTHONPATH=str(REPO), PORT=free_port())
    command = (TOOLS / "dist_train.sh", "tiny.py", 1)
    nodes = [start(*command, NNODES="2", NODE_RANK=rank, **env) for rank in "01"]
    assert_ranks_agree("".join(map(finish, nodes)), "logit")
    command = (TOOLS / "dist_test.sh", "tiny.py", "run/iter_12.pth", 2, "--out", "two ranks.json")
    assert "[2/2]" in run(*command, **env | dict(PORT=free_port()))  # One process would log [3/3].
    alone = mmscformer.test("tiny.py", "run/iter_12.pth")
    assert json.loads(Path("two ranks.json").read_text()) == pytest.approx(alone)


def test_the_gpus_flag_starts_the_processes_and_returns_their_status():
    """It runs under nohup, so SIGHUP must not stop it."""
    write_config(
        toy_config("iter", {"train_dataloader.batch_size": 2}), fault("hang_up_launcher", 2)
    )
    command = ("nohup", sys.executable, TOOLS / "train.py", "tiny.py", "--gpus=2", "--device=cpu")
    assert_ranks_agree(run(*command, PYTHONPATH=str(REPO)), "logit")
    refusal = run(*command, PYTHONPATH=str(REPO), status=1)
    assert "already holds checkpoints" in refusal
    assert "Traceback" not in refusal


@pytest.mark.parametrize(
    ("flags", "visible", "outcome"),
    [
        ("--gpus all", 8, 8),
        ("--gpus 4", 8, 4),
        ("--gpus 4", 2, "sees 2 GPU"),
        ("--gpus all", 0, "sees 0 GPU"),
        ("--gpus 2 --device cuda:1", 8, "CUDA_VISIBLE_DEVICES"),
        ("--gpus 2 --launcher slurm", 8, "--launcher"),
    ],
)
def test_the_gpus_flag_counts_the_devices(monkeypatch, flags, visible, outcome):
    monkeypatch.setattr("torch.cuda.device_count", lambda: visible)
    args = build_parser().parse_args(["train", "tiny.py", *flags.split()])
    if isinstance(outcome, int):
        assert process_count(args) == outcome
    else:
        with pytest.raises(ConfigError, match=outcome):
            process_count(args)


def test_a_segmentor_trains_under_slurm(shapes, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\n[ "$3" = "node[1-2]" ] && printf "127.0.0.1\\n127.0.0.2\\n"\n')
    scontrol.chmod(0o755)
    write_config(tiny_config("seg", shapes))
    env = dict(SLURM_NTASKS="2", SLURM_NODELIST="node[1-2]", MASTER_PORT=free_port())
    env.update(PATH=f"{tmp_path}:/usr/bin:/bin", GLOO_SOCKET_IFNAME="lo")
    command = ["train", "tiny.py", "--work-dir", "run", "--launcher", "slurm"]
    output = run_in_subprocess(command, [dict(env, SLURM_PROCID=rank) for rank in "01"])
    assert_ranks_agree(output, "mIoU")


def test_configs_train_under_the_toolboxes_own_tools(shapes):
    jobs = {}
    for task in ("det", "seg"):
        tiny_config(task, shapes).dump(f"{task}.py")
        tool = Path(importlib.import_module(f"mm{task}").__file__).parent / ".mim/tools/train.py"
        jobs[task] = start(sys.executable, tool, f"{task}.py", "--work-dir", task)
    assert "segm_mAP" in finish(jobs["det"])
    assert "mIoU" in finish(jobs["seg"])
    assert saved("det/epoch_2.pth")["meta"]["format_version"] == 1
    assert saved("seg/iter_6.pth")["meta"]["format_version"] == 1


@pytest.mark.skipif(not start_up_file().is_file(), reason="needs `mmscformer env --enable-ops`")
def test_mmdets_tools_that_import_the_ops_before_the_config(shapes):
    cfg = tiny_config("det", shapes, {"train_cfg.max_epochs": 1})
    cfg.dump("det.py")
    mmscformer.train(cfg, work_dir="run")
    tools = Path(importlib.import_module("mmdet").__file__).parent / ".mim/tools"
    scored = run(sys.executable, tools / "test.py", "det.py", "run/epoch_1.pth", "--out", "r.pkl")
    assert "segm_mAP" in scored
    matrix = tools / "analysis_tools/confusion_matrix.py"
    run(sys.executable, matrix, "det.py", "r.pkl", ".", MPLBACKEND="Agg")
    assert Path("confusion_matrix.png").stat().st_size > 1000


def test_a_detector_that_ignores_a_feature_map_trains_in_two_processes(shapes):
    cfg = tiny_config("det", shapes, {"model.neck.start_level": 1, "train_cfg.max_epochs": 1})
    write_config(cfg)
    command = ["train", "tiny.py", "--work-dir", "run", "--launcher", "pytorch"]
    assert_ranks_agree(run_in_subprocess(command, torchrun_variables(2)), "Saving")


def test_spawned_data_workers_have_the_ops(shapes):
    options = {
        "env_cfg.mp_cfg.mp_start_method": "spawn",
        "train_dataloader.num_workers": 1,
        "val_dataloader.num_workers": 0,
        "train_cfg.max_epochs": 1,
    }
    tiny_config("det", shapes, options).dump("tiny.py")
    assert "segm_mAP" in run_in_subprocess(["tiny.py"], [{}], script=TOOLS / "train.py")


def test_the_wheel_holds_every_file_and_finds_the_configs(tmp_path):
    for folder in ("mmscformer", "configs", "tools", "benchmarks"):
        shutil.copytree(REPO / folder, f"source/{folder}", ignore=shutil.ignore_patterns("__pyc*"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(REPO / name, "source")
    files = [path.relative_to("source") for path in Path("source").rglob("*") if path.is_file()]
    expected = {str(path) for path in files if path.parts[0] == "mmscformer"}
    expected |= {f"mmscformer/{path}" for path in files if path.parts[0] == "configs"}
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "./source")
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 100e6  # PyPI's limit.
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
        names = set(archive.namelist())
    assert "mmscformer/data/images.py" in expected
    assert expected <= names
    assert {name.split("/")[0].split("-")[0] for name in names} == {"mmscformer"}
    script = """
import mmscformer
print(mmscformer.load_config("mine.py").text)
"""
    Path("mine.py").write_text("_base_ = ['mmscformer::fpn_scformer_s_40k_ade20k.py']")
    output = run(sys.executable, "-c", script, PYTHONPATH=str(tmp_path / "site"))
    assert "site/mmscformer/configs/fpn_scformer_s_40k_ade20k.py" in output


def test_the_workers_save_and_end_when_their_launcher_is_killed():
    options = {"train_dataloader.batch_size": 2, "train_cfg.max_iters": 200}
    write_config(toy_config("iter", options), fault("kill_launcher", 1))
    command = (sys.executable, TOOLS / "train.py", "tiny.py", "--gpus=2", "--device=cpu")
    # The workers share the launcher's output, so this returns only once they have ended.
    run(*command, PYTHONPATH=str(REPO), status=-9)
    assert [path.name for path in Path("run").glob("*.pth")] == ["stopped_iter_2.pth"]
