import re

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


def test_the_main_job_is_timed_and_its_memory_follows_the_image_size(tmp_path):
    gigabytes = []
    for size in ((96, 64), (384, 256)):
        line = self_test.time_main_job(tmp_path / str(size[0]), "cpu", size, steps=1)
        gigabytes.append(float(re.search(r"([\d.]+) GB", line)[1]))
    assert gigabytes[1] > gigabytes[0] > 0.19  # The gradients of 48 million weights.
