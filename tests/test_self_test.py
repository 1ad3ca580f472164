import torch

from mmscformer.apis import self_test as trials
from mmscformer.cli import main

from .helpers import REPO


def test_every_trial_passes_here_and_leaves_nothing(capsys, tmp_path):
    assert main(["env", "--check"]) == 0
    report = capsys.readouterr().out
    assert report.count("\nok ") == 5 and report.startswith("mmscformer") and "Iter(" not in report
    assert {path.name for path in tmp_path.iterdir()} <= {"torch_home"}


def test_a_wrong_kernel_is_named_and_the_other_trials_go_on(capsys, monkeypatch):
    from mmcv import ops

    right = ops.roi_align
    monkeypatch.setattr(ops, "roi_align", lambda *arguments: right(*arguments) * 1.01)
    pool = torch.nn.functional.avg_pool2d

    def wrong_backward(x, window):
        pooled = pool(x, window)
        return pooled if x.dtype == torch.float64 else 2 * pooled.detach() - pooled

    monkeypatch.setattr(torch.nn.functional, "avg_pool2d", wrong_backward)
    monkeypatch.setattr(trials, "training", lambda *_: "left out")
    assert main(["env", "--check", "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert "FAILED   ops" in report and "roi_align_0_True" in report and "nms_offset" not in report
    assert "FAILED   gradients" in report and "ok       fuse" in report and ".py" in report
    assert str(REPO) not in report
