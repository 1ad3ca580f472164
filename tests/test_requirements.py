import runpy
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
from packaging.requirements import Requirement

from .helpers import REPO


@pytest.mark.parametrize(
    ("installed", "required"), [("onedl_mmengine", "onedl-mmengine"), ("numpy", "mmengine-lite")]
)
def test_the_fork_of_mmengine_is_not_installed_over(monkeypatch, tmp_path, installed, required):
    Path(f"{installed}-1.0.dist-info").mkdir()
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(REPO / "setup.py"))
    names = [Requirement(line).name for line in setup.call_args.kwargs["install_requires"]]
    assert [name for name in names if "mmengine" in name] == [required]


def test_mmengine_finds_the_ops_without_what_python_3_14_dropped(monkeypatch):
    from mmengine.utils.dl_utils import mmcv_full_available

    from mmscformer import compat

    monkeypatch.delattr("pkgutil.find_loader")
    compat.apply()
    assert mmcv_full_available()
