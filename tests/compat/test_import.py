import sys

import pytest

from ..helpers import run

pytestmark = pytest.mark.process


def test_backbone_and_help_need_no_toolbox_mmcv_or_opencv():
    script = """
import sys
sys.modules.update(dict.fromkeys(["mmcv", "mmdet", "mmseg", "mmpretrain", "cv2", "torchvision"]))
import mmscformer.cli, torch
print(len(mmscformer.SCFormer("xxs").eval()(torch.zeros(1, 3, 8, 8))), "maps")
mmscformer.cli.main(["train", "--help"])
"""
    output = run(sys.executable, "-c", script)
    assert "4 maps" in output and "--data-root" in output


def test_an_mmcv_with_its_own_ops_is_left_alone(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv/__init__.py").touch()
    (tmp_path / "mmcv/_ext.py").write_text("nms = 'its own'")
    script = """
import mmscformer, mmcv._ext
print(mmcv._ext.nms, hasattr(mmcv._ext, "roi_pool"), mmscformer.describe_environment()["ops"])
"""
    assert "its own False compiled mmcv" in run(sys.executable, "-c", script)
