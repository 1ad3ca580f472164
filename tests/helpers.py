import functools
import os
import socket
import subprocess
from pathlib import Path

import torch

REPO = Path(__file__).resolve().parents[1]
TEST_DATA = REPO / "tests/data"
VARIANTS = ["xxs", "xs", "s", "m", "ml", "l"]
TINY_ARCH = dict(
    channels=(8, 8, 16, 16),
    depths=(2, 1, 1, 2),
    expansions=(2, 2, 2, 2),
    depthwise_ffn_stages=1,
    num_heads=(1, 1, 2, 2),
)
TINY_IFORMER = dict(channels=(40, 40, 72, 48), attention_heads=((1,), (1,), (1, 2), (1,)))
TINY_BACKBONE = {
    "model.backbone.arch._delete_": True,
    "model.backbone.arch": TINY_ARCH,
    "model.backbone.init_cfg": None,
    "model.neck.in_channels": list(TINY_ARCH["channels"]),
}


@functools.cache
def _parsed(name):
    from mmscformer import load_config

    return load_config(REPO / "configs" / f"{name}.py")


def config(name, options=None, data_root=None):
    """A bundled config, parsed once a session, with options applied to a copy."""
    from mmscformer import load_config

    return load_config(_parsed(name), options, data_root)


def tiny_config(task, shapes, options=None):
    """Six steps of a very small model: two epochs for 'det', an iteration loop for 'seg'."""
    common = {**TINY_BACKBONE, "train_dataloader.batch_size": 2, "param_scheduler.0.end": 3}
    if task == "seg":
        name = "examples/fpn_shapes"
        common |= {
            "model.data_preprocessor.size": (64, 64),
            "train_cfg": dict(max_iters=6, val_interval=6),
            "default_hooks.checkpoint.interval": 3,
        }
    else:
        name = "examples/maskrcnn_shapes"
        common |= {
            "model.roi_head.bbox_head.fc_out_channels": 16,
            "model.test_cfg.rcnn.max_per_img": 5,
            "train_cfg": dict(_delete_=True, type="EpochBasedTrainLoop", max_epochs=2),
            "train_cfg.val_interval": 2,
            "default_hooks.checkpoint": dict(by_epoch=True, interval=1),
        }
    return config(name, common | (options or {}), shapes)


def randomise(model):
    """Give every weight and statistic a value that matters."""
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point():
                tensor.add_(torch.randn_like(tensor) * 0.05)
    return model


def assert_same_tensors(actual, expected):
    assert list(actual) == list(expected)
    assert [key for key in expected if not torch.equal(actual[key], expected[key])] == []


def saved(path):
    return torch.load(path, weights_only=True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def start(*command, **env):
    paths = [str(REPO / "tests/startup"), env.get("PYTHONPATH") or os.environ.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return subprocess.Popen(
        [str(word) for word in command],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    """Wait for a process, check how it ended, and return what it printed."""
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.terminate()
    assert process.returncode == status, output
    return output


def run(*command, status=0, **env):
    return finish(start(*command, **env), status)


def tiny_backbone(family, **options):
    """A very small SCFormer or IFormer, whose every weight matters."""
    import mmscformer

    arch = TINY_ARCH if family == "SCFormer" else TINY_IFORMER
    return randomise(getattr(mmscformer, family)(**{"arch": arch, **options}))


def relative_error(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return max(((torch.as_tensor(a) - b).norm() / b.norm()).item() for a, b in pairs)
