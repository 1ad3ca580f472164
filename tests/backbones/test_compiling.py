import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import mmscformer
from mmscformer.engine.compile import compile_backbones

from ..helpers import (
    TINY_ARCH,
    assert_same_tensors,
    relative_error,
    saved,
    tiny_backbone,
    tiny_config,
)

pytestmark = pytest.mark.skipif(torch.__version__ < "2.5", reason="compiling is refused")


@pytest.fixture(autouse=True)
def _no_graphs_yet():
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("family", "options", "graphs"),
    [
        # The first block has no drop path. The other five are of two kinds, with five drop rates.
        ("SCFormer", dict(arch={**TINY_ARCH, "depths": (6, 1, 1, 1)}, drop_path_rate=0.3), 3),
        ("IFormer", dict(with_cp=True), 1),
    ],
)
def test_blocks_share_whole_graphs_over_sizes(family, options, graphs):
    plain = tiny_backbone(family, out_indices=0, **options)
    compiled, counter = copy.deepcopy(plain), CompileCounter()
    compile_backbones(compiled, backend=counter, fullgraph=True)
    for size in [(128, 128), (160, 224), (133, 101)]:
        x = torch.randn(2, 3, *size)
        outputs = []
        for model in (plain, compiled):
            torch.manual_seed(0)
            outputs.append(model(x))
            outputs[-1][0].square().mean().backward()
        assert relative_error(*outputs) < 1e-6
    assert counter.frame_count == graphs + 1  # One more graph checks that the compiler works.
    assert_same_tensors(compiled.state_dict(), plain.state_dict())


@pytest.mark.slow
def test_the_real_compiler_gives_the_same_gradients_without_recompiling():
    """SCFormer only: in iFormer's blocks, the real compiler fixes the size."""
    two_heads = {**TINY_ARCH, "num_heads": (2,) * 4}
    plain = tiny_backbone("SCFormer", arch=two_heads, out_indices=0, with_cp=True)
    compiled = copy.deepcopy(plain)
    compile_backbones(compiled, fullgraph=True)
    torch._dynamo.utils.counters.clear()
    for number, size in enumerate([(224, 320), (288, 256), (333, 250)]):
        x = torch.randn(2, 3, *size)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            for model in (plain, compiled):
                model.zero_grad()
                sum((output - 1).pow(3).mean() for output in model(x)).backward()
        gradients = [
            [torch.cat([p.grad.flatten() for p in m.parameters()])] for m in (compiled, plain)
        ]
        assert relative_error(*gradients) < 1e-3
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # One for each block.
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict())


def test_the_flag_compiles_the_backbone_only_and_keeps_the_keys(shapes, monkeypatch):
    counter, compile_for_real = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile_for_real(f, backend=counter))
    options = {"train_cfg": dict(max_iters=1, val_begin=9), "model.backbone.arch.depths": (1,) * 4}
    model = mmscformer.train(
        tiny_config("seg", shapes, options), compile=True, work_dir="run"
    ).model
    assert counter.frame_count > 1  # The first graph only checks that the compiler works.
    compiled = [name for name, module in model.named_modules() if module._compiled_call_impl]
    assert compiled == [f"backbone.stages.{stage}.blocks.0" for stage in range(4)]
    backbone = mmscformer.SCFormer({**TINY_ARCH, "depths": (1, 1, 1, 1)})
    assert {f"backbone.{key}" for key in backbone.state_dict()} < set(
        saved("run/iter_1.pth")["state_dict"]
    )
