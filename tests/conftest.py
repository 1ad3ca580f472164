import logging
import os
import sys
import sysconfig
from pathlib import Path

# The tests assume a CPU. This comes first, because mmengine chooses its device as it is imported.
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

import pytest
import torch

import mmscformer  # Before any toolbox, which needs its fallback ops.
from mmscformer.checkpoint.load_timm import load_timm_model
from mmscformer.errors import CheckpointError

from . import shortcuts
from .helpers import REPO, randomise, saved

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import it themselves.


def pytest_runtest_logstart():
    shortcuts.freeze_survivors()


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real samples. Its absence skips a test, except on CI."""
    folder = Path(os.environ.get("MMSCFORMER_TEST_DATA", REPO / "../shared/data")).resolve()
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"no real samples at {folder}; set MMSCFORMER_TEST_DATA"
        )
    return folder


@pytest.fixture(scope="session")
def other_libraries():
    """The folder of requirements-examples.txt. Its absence skips a test, except on CI."""
    folder = Path(sysconfig.get_path("purelib", vars={"base": Path(sys.prefix, "examples")}))
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make test` installs the libraries")
    return folder


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    from mmscformer.apis.demo import draw_dataset

    root = tmp_path_factory.mktemp("shapes")
    draw_dataset(root, train=6, val=3, size=64)
    return root


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch_home"))
    torch.manual_seed(0)


@pytest.fixture
def log(monkeypatch):
    """A function that returns all that mmengine's loggers have been told during the test."""
    from mmengine.logging import MMLogger

    lines = []

    def record(self, entry):
        lines.append(f"{logging.getLevelName(entry.levelno)} {entry.getMessage()}")

    monkeypatch.setattr(MMLogger, "callHandlers", record)
    return lambda: "\n".join(lines)


@pytest.fixture(scope="session")
def resnet18():
    """The name of a real ImageNet model. Failing to download it skips a test, except on CI."""
    try:
        load_timm_model("resnet18.a1_in1k")
    except CheckpointError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    return "resnet18.a1_in1k"


@pytest.fixture
def files_read(monkeypatch):
    """The names of the files that ``torch.load`` is given during the test."""
    names, load = [], torch.load

    def noting(file, *arguments, **options):
        if arguments[:1] != ("meta",):  # That reads no tensor.
            names.append(Path(getattr(file, "name", file)).name)
        return load(file, *arguments, **options)

    monkeypatch.setattr(torch, "load", noting)
    return names


@pytest.fixture
def dummy_starter(monkeypatch, tmp_path):
    """Starter weights for XXS alone, whichever the package has. Gives their state dict."""
    from mmscformer.checkpoint import starter, writing

    monkeypatch.setattr(starter, "FOLDER", tmp_path / "starters")
    path = starter.FOLDER / "scformer_xxs.pth"
    writing.save_backbone(randomise(mmscformer.SCFormer("xxs")), path, float16=True, warm_start={})
    return {key: t.float() if t.ndim else t for key, t in saved(path)["state_dict"].items()}
