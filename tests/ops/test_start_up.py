"""Tests the start-up file, in interpreters that load none of this environment's .pth files."""

import sys
import sysconfig
from pathlib import Path

import pytest

from mmscformer import compat
from mmscformer.cli import main

from ..helpers import REPO, run

pytestmark = pytest.mark.process
PACKAGES = sysconfig.get_path("purelib")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A site folder with the file that `env --enable-ops` writes, and an mmcv without ops."""
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv/__init__.py").touch()
    monkeypatch.setattr(compat, "start_up_file", lambda: tmp_path / "ops.pth")
    assert main(["env", "--enable-ops"]) == 0
    return tmp_path


def python(site, code, *paths, status=0):
    start = f"import site, sys; before = set(sys.modules); site.addsitedir({str(site)!r})"
    more = f"sys.path += {[str(path) for path in paths]!r}"
    return run(sys.executable, "-I", "-S", "-c", f"{start}; {more}; {code}", status=status)


def test_it_imports_nothing_until_the_ops_are_wanted(site):
    code = "print([name for name in set(sys.modules) - before if 'encodings' not in name])"
    code += "; import mmcv._ext; print(mmcv._ext.nms.__module__)"
    assert python(site, code, REPO, PACKAGES).split() == ["[]", "mmscformer.ops.nms"]


def test_a_program_that_never_imports_us_reads_a_bundled_base(site):
    Path("stock.py").write_text("_base_ = ['mmdet::_base_/default_runtime.py']")
    Path("mine.py").write_text("_base_ = ['mmscformer::fpn_scformer_s_40k_ade20k.py']")
    code = "from mmengine import Config; Config.fromfile('stock.py')"
    code += "; print('mmscformer' in sys.modules, end=' ')"
    code += "; print(Config.fromfile('mine.py', import_custom_modules=False).model.backbone.arch)"
    assert "False s\n" in python(
        site, f"import warnings; warnings.simplefilter('ignore'); {code}", REPO, PACKAGES
    )


def test_compiled_ops_come_first(site):
    (site / "mmcv/_ext.py").write_text("nms = 'its own'")
    assert "its own" in python(site, "import mmcv._ext; print(mmcv._ext.nms)", REPO)


def test_it_is_harmless_once_we_are_uninstalled(site):
    assert "No module named 'mmcv._ext'" in python(site, "import mmcv._ext", status=1)


def test_it_can_be_undone(site):
    assert main(["env", "--disable-ops"]) == 0
    assert "No module named 'mmcv._ext'" in python(site, "import mmcv._ext", REPO, status=1)


def test_an_environment_that_cannot_be_written_is_explained(monkeypatch, capsys):
    monkeypatch.setattr(compat, "start_up_file", lambda: Path("absent/ops.pth"))
    assert main(["env", "--enable-ops"]) == 1
    assert "import mmscformer" in capsys.readouterr().err
