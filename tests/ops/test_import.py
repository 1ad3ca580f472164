import sys

import pytest

from ..helpers import run

pytestmark = pytest.mark.process


# One interpreter, which is allowed more packages as it goes.
SCRIPT = """
import contextlib, sys
sys.modules.update(dict.fromkeys(["mmcv", "mmdet", "mmseg", "mmpretrain", "cv2", "torchvision"]))
import mmscformer.cli, torch
print(len(mmscformer.SCFormer("xxs").eval()(torch.zeros(1, 3, 8, 8))), "feature maps")
with contextlib.suppress(SystemExit):
    mmscformer.cli.main(["train", "--help"])

del sys.modules["torchvision"]
import mmscformer.timm_models, timm
model = mmscformer.fuse(timm.create_model("scformer_xxs", num_classes=10))
print(model(torch.zeros(1, 3, 32, 32)).shape)

del sys.modules["mmcv"]
import mmcv._ext
print(mmcv._ext.nms, hasattr(mmcv._ext, "roi_pool"), mmscformer.describe_environment()["ops"])

del sys.modules["cv2"]
from mmscformer import load_config
from mmengine.registry import RUNNERS
print(RUNNERS.get("MMSCFormerRunner").__name__)
"""


def test_what_needs_no_toolbox(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv/__init__.py").touch()
    (tmp_path / "mmcv/_ext.py").write_text("nms = 'its own'")
    output = run(sys.executable, "-c", SCRIPT)
    assert "4 feature maps" in output  # The backbone.
    assert "--data-root" in output  # The help text.
    assert "[1, 10]" in output  # The timm adapter.
    assert "its own False compiled mmcv" in output  # An mmcv with its own ops is left alone.
    assert "MMSCFormerRunner" in output  # The engine needs no OpenCV.
