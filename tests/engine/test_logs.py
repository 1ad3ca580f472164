"""What reaches the console, and what only the log file."""

from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper
from torch import nn

from mmscformer.engine.logs import shorten_console


def test_frozen_tensors_are_listed_in_the_file_alone(tmp_path, capsys):
    logger = MMLogger.get_instance(tmp_path.name, log_file=str(tmp_path / "run.log"))
    shorten_console(logger)
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    try:
        build_optim_wrapper(
            model, dict(optimizer=dict(type="SGD", lr=0.1), paramwise_cfg=dict(bias_lr_mult=2))
        )
        logger.warning("Worth reading.")
    finally:
        del MMLogger._instance_dict[tmp_path.name]  # Otherwise later tests would log to it.
    (line,) = capsys.readouterr().out.splitlines()
    assert "Worth reading." in line
    assert "0.weight" in (tmp_path / "run.log").read_text()
