import logging
import os
from pathlib import Path

import pytest
import torch

import mmscformer  # noqa: F401  # Before any toolbox, which needs its fallback ops.
from mmscformer.errors import CheckpointError
from mmscformer.loading.from_timm import load_timm_model

from .helpers import REPO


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
def shapes(tmp_path_factory):
    from mmscformer.demo.shapes import draw_dataset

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
