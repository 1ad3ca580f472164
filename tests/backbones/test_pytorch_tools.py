"""Each of PyTorch's tools is given one input, and its result must be right on another, odd one."""

import copy
import io
import pickle

import pytest
import torch
from torch.export import Dim
from torchvision.models.feature_extraction import create_feature_extractor

import mmscformer
from mmscformer.backbones import iformer, scformer
from mmscformer.backbones.registered import BACKBONES

from .. import torchscript
from ..helpers import randomise, relative_error, tiny_backbone

EXAMPLE = (2, 3, 128, 160)


def scripted(model):
    file = io.BytesIO()
    torchscript.save(torchscript.script(model), file)
    file.seek(0)
    return torchscript.load(file)


def extracted(model):
    nodes = [f"out_norms.{stage}" for stage in range(4)]
    extractor = create_feature_extractor(model, nodes, suppress_diff_warning=True)
    return lambda x: list(extractor(x).values())


def exported(model):
    height, width = torch.export.dims("height", "width", min=model.min_export_size, max=2048)
    shapes = ({0: Dim("batch"), 2: height, 3: width},)
    return torch.export.export(model, (torch.randn(EXAMPLE),), dynamic_shapes=shapes).module()


def compiled(model):
    torch._dynamo.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager" if model.training else "eager")


def hooked(model):
    def from_stages(x):
        seen = []
        for stage in model.stages:
            stage.register_forward_hook(lambda _, inputs, output: seen.append(output))
        model(x)
        return [norm(x) for norm, x in zip(model.out_norms.values(), seen, strict=True)]

    return from_stages


TOOLS = {
    "script": scripted,
    "trace": lambda model: torchscript.trace(model, torch.randn(EXAMPLE), check_trace=False),
    "fx": torch.fx.symbolic_trace,
    "fx_then_script": lambda model: torchscript.script(torch.fx.symbolic_trace(model)),
    "feature_extractor": extracted,
    "export": exported,
    "compile": compiled,
    "hooks": hooked,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}
pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:The TorchScript type system"
)


def sweep():
    """The variants repeat the same layers, so the two slow tools get only the smallest."""
    for name in BACKBONES:
        for tool in TOOLS:
            is_long = tool in ("export", "compile") and name not in ("scformer_xxs", "iformer_s")
            is_slow = is_long or name in ("iformer_b", "iformer_l")
            yield pytest.param(name, tool, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(("name", "tool"), list(sweep()))
def test_every_variant_goes_through_every_tool(name, tool):
    family, arch = BACKBONES[name]
    model = family(arch, drop_path_rate=0.1).eval().requires_grad_(False)
    x = torch.randn(3, 3, model.min_export_size, 101)
    assert relative_error(TOOLS[tool](model)(x), model(x)) < 1e-4


@pytest.mark.parametrize("tool", ["script", "fx_then_script", "pickle"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny_backbone("SCFormer", output_stride=8, with_cp=True, out_indices=(2, 0)),
        lambda: tiny_backbone("SCFormer", norm_cfg=dict(type="GN"), out_norm=False),
        lambda: tiny_backbone("IFormer", with_cp=True, out_indices=1),
        lambda: mmscformer.fuse(tiny_backbone("SCFormer")),
        lambda: mmscformer.fuse(tiny_backbone("IFormer")),
        lambda: mmscformer.fuse(randomise(scformer.SCFormer("xxs"))),
        lambda: iformer.IFormer("s", out_indices=[0]),
    ],
)
def test_so_do_the_other_forms_on_an_image_smaller_than_the_pools(build, tool):
    model, x = build().eval(), torch.randn(1, 3, 19, 37)
    assert relative_error(TOOLS[tool](model)(x), model(x)) < 1e-4


@pytest.mark.parametrize("tool", ["script", "fx", "compile"])
@pytest.mark.parametrize("family", ["SCFormer", "IFormer"])
def test_the_gradients_in_training_stay_the_same(family, tool):
    model = tiny_backbone(family, drop_path_rate=0.3, with_cp=True)
    x, gradients = torch.randn(4, 3, 67, 45), []
    for network in (TOOLS[tool](copy.deepcopy(model)), model):
        torch.manual_seed(0)
        sum((output - 1).pow(3).mean() for output in network(x)).backward()
        by_name = sorted(network.named_parameters())
        gradients.append([torch.cat([param.grad.flatten() for _, param in by_name])])
    assert relative_error(*gradients) < 1e-3
