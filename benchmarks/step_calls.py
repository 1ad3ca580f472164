"""Counts what a training step asks of a GPU: operator calls, and synchronisations with the host.

    python benchmarks/step_calls.py data/coco maskrcnn_scformer_l_1x_coco mine.py \
        mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py

It runs on the CPU, and follows which tensors would be on the device. A synchronisation is a read
of such a tensor's values, a result whose shape depends on them, or a blocking copy to the device.
Those within the backward pass are not seen. The toolboxes' counts vary with the batch's objects.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.hub import get_config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

import mmscformer
from mmscformer.inference.measure import OperatorCounter
from mmscformer.text import format_table

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
DYNAMIC_SHAPES = {"nonzero", "unique", "masked_select", "bincount", "nms"}
FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}


def calling_package(frame: FrameType | None) -> str:
    while frame:
        module = frame.f_globals["__name__"]
        # Our NMS stands in for mmcv's, which waits for the device just as it does.
        if module.startswith("mm") and module != "mmscformer.ops.nms":
            return module.partition(".")[0]
        frame = frame.f_back
    return "other"


class SyncCounter(TorchFunctionMode):
    """Counts synchronisations by the package that asks for them."""

    def __init__(self, on_device: Sequence[Tensor]) -> None:
        super().__init__()
        self.on_device = WeakTensorKeyDictionary(dict.fromkeys(on_device, True))
        self.counts: Counter[str] = Counter()

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_on_device = any(tensor in self.on_device for tensor in tensors)
        # Code that means the host writes "cpu". Any other device stands for the model's.
        devices = [kwargs.get("device"), *(args if name == "to" else ())]
        is_sent = any(isinstance(device, torch.device) for device in devices)
        if (
            name == "__get__"
            and is_on_device
            and function.__self__.__name__ in ("is_cpu", "is_cuda")
        ):
            return function.__self__.__name__ == "is_cuda"
        result = function(*args, **kwargs)
        has_mask = name in ("__getitem__", "__setitem__") and any(
            isinstance(x, Tensor) and x.dtype == torch.bool for x in tree_leaves(args[1])
        )
        is_fetched = is_on_device and name in READS
        is_copied = (name == "new_tensor" and is_on_device) or (
            is_sent and not is_on_device and name in ("to", *FROM_PYTHON)
        )
        if is_fetched or is_copied or (is_on_device and (has_mask or name in DYNAMIC_SHAPES)):
            self.counts[calling_package(sys._getframe())] += 1
        if (is_fetched or is_copied) and any(result is tensor for tensor in tensors):
            result = result.clone()  # On the CPU, the move has returned its argument.
        if (is_on_device or is_sent) and not is_fetched:
            self.on_device.update({x: True for x in tree_leaves(result) if isinstance(x, Tensor)})
        return result


class _Counted(Exception):
    pass


class StepCounter(Hook):
    """Counts the second step, with the other hooks' work after it, and then ends the run."""

    priority = "LOWEST"

    def __init__(self) -> None:
        self.modes = ExitStack()
        self.in_step, self.in_optimizer = OperatorCounter(), OperatorCounter()

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if batch_idx:
            self.syncs = SyncCounter([*runner.model.parameters(), *runner.model.buffers()])
            wrapper = runner.optim_wrapper
            wrapper.step = self._counted(wrapper.step)
            self.modes.enter_context(self.syncs)
            self.modes.enter_context(self.in_step)

    def _counted(self, step: Callable[..., None]) -> Callable[..., None]:
        def counted(**options: object) -> None:
            with self.in_optimizer:
                step(**options)

        return counted

    def after_train_iter(self, runner: Runner, batch_idx: int, **_: object) -> None:
        if batch_idx:
            raise _Counted


def count_step(cfg: Config) -> StepCounter:
    """Train for two steps of one batch, taking the paths that a GPU would take."""
    counter = StepCounter()
    # At the recipe's size, the early feed-forwards are computed twice.
    recomputing = mock.patch("mmscformer.backbones.scformer.MIN_RECOMPUTED_VALUES", 2**17)
    with tempfile.TemporaryDirectory() as folder, recomputing:
        cfg.merge_from_dict(
            {
                "work_dir": folder,
                "accumulate": 1,
                "randomness.seed": 0,
                "log_level": "ERROR",
                # mmengine shares loggers and visualisers among runs of the same name.
                "experiment_name": Path(folder).name,
                "visualizer": dict(name=Path(folder).name, vis_backends=None),
                "train_dataloader": dict(batch_size=2, num_workers=0, persistent_workers=False),
                "optim_wrapper": dict(type="OptimWrapper", optimizer=dict(foreach=True)),
                "model.backbone.init_cfg": None,
            }
        )
        if cfg.model.backbone.type == "SCFormer":  # Its random weights must not be frozen.
            cfg.model.backbone.update(frozen_stages=-1, norm_eval=False)
        runner = RUNNERS.build(cfg)
        runner.register_hook(counter)
        try:
            with counter.modes:
                runner.train()
        except _Counted:
            return counter
    raise SystemExit("The config trains for fewer than two steps.")


def count_calls(name: str, coco: str) -> StepCounter:
    """Count a step of a bundled, a stock or a user's config, on small images."""
    cfg = mmscformer.load_config(
        get_config(name) if "::" in name else name, data_root=coco if "coco" in name else None
    )
    for step in cfg.train_dataloader.dataset.pipeline:
        if step.type == "Resize":  # For speed.
            step.scale = (448, 320)
    return count_step(cfg)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", help="COCO's folder, for the configs that train on it")
    parser.add_argument("configs", nargs="+")
    args = parser.parse_args()
    rows = []
    for name in args.configs:
        step = count_calls(name, args.coco)
        syncs = step.syncs.counts
        counts = step.in_step.count, step.in_optimizer.count, syncs.total(), syncs["mmscformer"]
        rows.append([name, *map(str, counts)])
    titles = ["config", "operator calls", "in the optimiser", "synchronisations", "in mmscformer"]
    print(format_table(titles, rows))


if __name__ == "__main__":
    main()
