"""Dense models under CUDA's float16 autocast, emulated on the CPU."""

from contextlib import contextmanager

import pytest
import torch
from mmengine.optim.optimizer import amp_optimizer_wrapper
from torch.overrides import TorchFunctionMode

import mmscformer

from .helpers import TINY_BACKBONE, config, tiny_config
from .user_data.test_planning import init, instances, regions, sparse_images

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.4", reason="no float16 autocast for the CPU"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="`env --check` tries the real one"),
]
# What CUDA's autocast runs in float32 and the CPU's does not, from PyTorch's documentation.
IN_FLOAT32 = set(
    "exp expm1 log log2 log10 log1p pow __pow__ reciprocal rsqrt sum prod cumsum norm normalize "  # noqa: SIM905
    "softmax log_softmax softplus layer_norm group_norm cosine_similarity interpolate".split()
)


class CudaAutocastRules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if torch.is_autocast_enabled("cpu"):
            assert name != "binary_cross_entropy", "CUDA's autocast refuses it"
            if name in IN_FLOAT32 and getattr(args[0], "dtype", None) == torch.float16:
                args = (args[0].float(), *args[1:])
        return function(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    @contextmanager
    def autocast(dtype=None):
        with torch.autocast("cpu", torch.float16), CudaAutocastRules():
            yield

    monkeypatch.setattr("mmengine.runner.amp.autocast", autocast)
    monkeypatch.setattr(amp_optimizer_wrapper, "is_cuda_available", lambda: True)
    monkeypatch.setattr(
        amp_optimizer_wrapper, "GradScaler", lambda: torch.amp.GradScaler("cpu", 64)
    )
    monkeypatch.setattr("mmscformer.apis.train.cpu_has_bfloat16", lambda: False)
    for module in ("apis.train", "engine.runner"):
        monkeypatch.setattr(f"mmscformer.{module}.check_amp_device", lambda: None)


def assert_takes_a_step(cfg, options):
    options = options | dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator"])
    options["train_cfg"] = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=1)
    types = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: types.add(out.dtype) if type(module) is torch.nn.Conv2d else None
    ):
        runner = mmscformer.train(cfg, amp=True, accumulate=1, cfg_options=options)
    assert types == {torch.float16}
    assert runner.optim_wrapper.optimizer.state


@pytest.mark.parametrize(
    "data", [instances, regions, lambda: sparse_images((96, 64), (9, 9, 9, 9))]
)
@pytest.mark.parametrize("pretrained", [True, False])
def test_inits_configs(dummy_starter, data, pretrained):
    cfg, _ = init(data(), arch="xxs", size=64, pretrained=pretrained)
    for key in ("init_cfg", "frozen_stages", "norm_eval"):
        cfg.model.backbone.pop(key, None)
    few = {"model.train_cfg.rcnn.sampler.num": 4} if "rpn_head" in cfg.model else {}
    assert_takes_a_step(cfg, TINY_BACKBONE | few | {"train_dataloader.batch_size": 2})


def test_a_detector_with_more_proposals_than_mmcvs_default_split(shapes):
    options = {"model.train_cfg.rpn_proposal.nms_pre": 12000, "model.train_cfg.rcnn.sampler.num": 4}
    options["model.rpn_head.anchor_generator.scales"] = [1 + i / 4 for i in range(14)]
    assert_takes_a_step(tiny_config("det", shapes), options)


@pytest.mark.parametrize(
    ("name", "folder", "resize"),
    [
        ("maskrcnn_scformer_s_1x_coco", "coco", {}),
        (
            "fpn_scformer_s_40k_ade20k",
            "ade/ADEChallengeData2016",
            {"model.data_preprocessor.size": (64, 64)},
        ),
    ],
)
def test_the_papers_configs(shared_data, name, folder, resize):
    options = TINY_BACKBONE | resize | {"train_dataloader": dict(batch_size=2, num_workers=0)}
    options["train_dataloader.dataset.pipeline.2.scale"] = (64, 32)
    cfg = config(name, options, shared_data / folder)
    assert_takes_a_step(cfg, {} if resize else {"model.train_cfg.rcnn.sampler.num": 2})
