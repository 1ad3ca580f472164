import torch

from mmscformer.apis import self_test
from mmscformer.cli import main

from .helpers import REPO


def test_every_check_passes_and_leaves_no_files(capsys, tmp_path):
    assert main(["env", "--check"]) == 0
    report = capsys.readouterr().out
    assert report.count("\nok ") == 5
    assert report.startswith("mmscformer")
    assert "Iter(" not in report
    assert {path.name for path in tmp_path.iterdir()} <= {"torch_home"}


def test_a_wrong_kernel_is_named_and_the_other_checks_still_run(capsys, monkeypatch):
    from mmcv import ops

    roi_align = ops.roi_align
    monkeypatch.setattr(ops, "roi_align", lambda *arguments: roi_align(*arguments) * 1.01)
    pool = torch.nn.functional.avg_pool2d

    def wrong_backward(x, window):
        pooled = pool(x, window)
        return pooled if x.dtype == torch.float64 else 2 * pooled.detach() - pooled

    monkeypatch.setattr(torch.nn.functional, "avg_pool2d", wrong_backward)
    monkeypatch.setattr(self_test, "_check_training", lambda *_: "not run")
    assert main(["env", "--check", "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert "FAILED   ops" in report
    assert "roi_align_0_True" in report
    assert "nms_offset" not in report
    assert "FAILED   gradients" in report
    assert "ok       fuse" in report
    assert ".py" in report
    assert str(REPO) not in report
