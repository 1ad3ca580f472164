"""Runs the examples of docs/outside-openmmlab.md, and the package with only its requirements."""

import ast
import runpy
import shutil
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch
from packaging.requirements import Requirement

import mmscformer
from mmscformer.backbones import iformer, scformer
from mmscformer.checkpoint.starter import FOLDER
from mmscformer.checkpoint.writing import save_backbone

from .helpers import REPO, VARIANTS, assert_same_tensors, free_port, randomise, run, saved
from .test_docs import code_blocks

EXAMPLES = code_blocks(REPO / "docs/outside-openmmlab.md", "python")
HAS_STARTER_WEIGHTS = """
import mmscformer, torch
(ours,) = [module for module in model.modules() if isinstance(module, mmscformer.SCFormer)]
starter = mmscformer.SCFormer("s", pretrained=True).state_dict()
for key, tensor in ours.state_dict().items():
    assert torch.equal(tensor, starter[key]), key
"""
LEARNS = """
assert loss.isfinite()
loss.backward()
assert ours.stem[0].conv.weight.grad.abs().sum() > 0
"""
LOSSES = {
    "smp.FPN": """
assert preprocess.keywords["mean"] == [0.485, 0.456, 0.406]
loss = model(torch.randn(2, 3, 64, 96)).square().mean()
""",
    "Mask2FormerConfig(": """
masks, labels = [torch.ones(1, 64, 64)] * 2, [torch.tensor([1])] * 2
loss = model.train()(torch.randn(2, 3, 64, 64), mask_labels=masks, class_labels=labels).loss
""",
    "RTDetrConfig(": """
labels = dict(class_labels=torch.tensor([1]), boxes=torch.tensor([[0.5, 0.5, 0.2, 0.2]]))
loss = model.train()(torch.randn(2, 3, 128, 128), labels=[labels] * 2).loss
""",
    "MaskRCNN(": """
model.transform.min_size, model.roi_heads.fg_bg_sampler.batch_size_per_image = (96,), 8
mask = torch.ones(1, 96, 96, dtype=torch.uint8)
target = dict(boxes=torch.tensor([[8.0, 8, 60, 60]]), labels=torch.tensor([1]), masks=mask)
loss = sum(model([torch.rand(3, 96, 96)], [target]).values())
""",
}


def example(phrase):
    (source,) = [source for source in EXAMPLES if phrase in source]
    return source


def names_after(source, **given):
    exec(source, given)
    return given


def link_distributions(requirements, site, seen):
    """Fill a folder with links to the packages that pip would install for these requirements."""
    for requirement in requirements:
        found = metadata.distribution(requirement.name)
        key = found.name, frozenset(requirement.extras)
        if key in seen:
            continue
        seen.add(key)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        needed = [Requirement(line) for line in found.requires or ()]
        needed = [r for r in needed if not r.marker or any(map(r.marker.evaluate, extras))]
        link_distributions(needed, site, seen)


def site_with(requirements, folder):
    link_distributions(map(Requirement, requirements), folder, set())
    return folder


@pytest.fixture(scope="module")
def torch_alone(tmp_path_factory):
    return site_with(["torch"], tmp_path_factory.mktemp("torch_alone"))


@pytest.fixture(scope="module")
def bare_install(tmp_path_factory):
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(REPO / "setup.py"))
    site = site_with(setup.call_args.kwargs["install_requires"], tmp_path_factory.mktemp("bare"))
    (site / "mmscformer").symlink_to(REPO / "mmscformer")
    return site


def python_in(site, *words, status=0):
    """Run Python with no package but those in ``site``."""
    offline = dict(http_proxy=f"http://127.0.0.1:{free_port()}", no_proxy="")
    return run(sys.executable, "-S", *words, status=status, PYTHONPATH=str(site), **offline)


@pytest.mark.process
@pytest.mark.parametrize("phrase", LOSSES)
def test_other_libraries_models_start_from_our_weights_and_learn(phrase, other_libraries):
    script = example(phrase) + HAS_STARTER_WEIGHTS + LOSSES[phrase] + LEARNS
    run(sys.executable, "-c", script, PYTHONPATH=str(other_libraries), HF_HUB_OFFLINE="1")


def test_the_training_loop_learns():
    batch = torch.randn(4, 3, 64, 64), torch.arange(4)
    assert names_after(example("in loader"), loader=[batch] * 10)["loss"] < 1  # It starts at 2.3.


def test_the_timm_example():
    names = names_after(example("timm.create_model"))
    assert names["classifier"](torch.randn(2, 3, 64, 64)).shape == (2, 10)
    assert names["features"].feature_info.reduction() == [4, 8, 16, 32]


def test_the_exported_program_works_down_to_min_export_size():
    names = names_after(example("torch.export.export"))
    for shape in [(1, 3, 81, 81), (3, 3, 96, 301), (2, 3, 250, 128)]:
        x = torch.randn(shape)
        actual, expected = names["program"].module()(x), names["backbone"](x)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.process
def test_the_hub_needs_only_torch(torch_alone):
    script = example("torch.hub.load").replace("path/to/clone", REPO.as_posix())
    python_in(torch_alone, "-c", script + "torch.save(backbone.state_dict(), 'hub.pth')")
    assert_same_tensors(saved("hub.pth"), mmscformer.SCFormer("s", pretrained=True).state_dict())


@pytest.mark.process
def test_a_copy_of_each_file_builds_every_variant_and_loads_our_weights(torch_alone):
    expected, x = {}, torch.randn(1, 3, 45, 70)
    for arch in VARIANTS:
        shutil.copy(FOLDER / f"scformer_{arch}.pth", ".")
        expected[f"scformer_{arch}"] = mmscformer.SCFormer(arch, pretrained=True).eval()(x)
    trained = randomise(mmscformer.IFormer("s")).eval()
    save_backbone(trained, Path("iformer_s.pth"))
    expected["iformer_s"] = trained(x)
    torch.save((x, expected), "expected.pth")
    for module in (scformer, iformer):
        shutil.copy(module.__file__, ".")
    checks = """
import iformer, scformer, torch
x, expected = torch.load("expected.pth")
for name, feature_maps in expected.items():
    family, arch = name.split("_")
    model = scformer.SCFormer(arch) if family == "scformer" else iformer.IFormer(arch)
    globals()[family].load_weights(model, name + ".pth")
    torch.testing.assert_close(model.eval()(x), feature_maps)
with torch.device("meta"):
    print(len(expected), [iformer.IFormer(arch).out_channels[-1] for arch in "bl"])
"""
    output = python_in(torch_alone, "-c", example("from scformer import") + checks)
    assert "7 [512, 640]" in output


@pytest.mark.parametrize(
    "arch", ["xs", scformer.SCFormerArch((24, 48, 120, 192), (2,) * 4, (8, 4, 4, 4), 3)]
)
def test_the_copied_loader_refuses_another_network(arch):
    model = scformer.SCFormer(arch)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"scformer_xxs\.pth"):
        scformer.load_weights(model, FOLDER / "scformer_xxs.pth")
    assert_same_tensors(model.state_dict(), before)


def test_the_copied_loader_takes_the_first_stages_of_a_whole_model():
    trained = randomise(scformer.SCFormer("xxs", out_indices=[3], out_norm=False))
    state = {f"backbone.{key}": tensor for key, tensor in trained.state_dict().items()}
    torch.save({"meta": {}, "state_dict": state | {"head.weight": torch.ones(1)}}, "model.pth")
    model = scformer.SCFormer("xxs", out_indices=[0, 1])
    scformer.load_weights(model, "model.pth")
    assert_same_tensors(model.stages[1].state_dict(), trained.stages[1].state_dict())


def test_what_both_files_must_hold_is_the_same_in_each():
    def definitions(module):
        tree = ast.parse(Path(module.__file__).read_text())
        return {node.name: ast.dump(node) for node in tree.body if hasattr(node, "name")}

    ours, theirs = definitions(scformer), definitions(iformer)
    for name in ("DropPath", "drop_path_rates", "load_weights", "in_fastest_layout"):
        assert ours[name] == theirs[name], name


@pytest.mark.process
def test_the_requirements_alone_give_a_working_backbone(bare_install):
    script = EXAMPLES[0] + "import mmscformer; print(mmscformer.fuse(backbone).out_channels)"
    assert "(40, 80, 200, 320)" in python_in(bare_install, "-c", script)


@pytest.mark.process
def test_with_the_requirements_alone_each_command_names_what_to_install(bare_install):
    config = "maskrcnn_scformer_xxs_1x_coco"
    commands = [
        "init boxes --data . -o mine.py",
        "swap mmdet::retinanet/retinanet_r50_fpn_1x_coco.py -o mine.py",
        f"check-data {config}",
        "warm-start --arch s --images . -o start.pth",
        "download ade20k",
        f"train {config}",
        f"test {config} model.pth",
        "report .",
        "predict model.pth photo.jpg --out-dir out",
        "export model.pth -o model.onnx",
        "benchmark resnet18",
        "robustness model.pth",
        "table --plan",
        "analyze model.pth photo.jpg --out-dir out",
        "demo",
        "env --check",
    ]
    script = "import sys; from mmscformer.cli import main\n"
    script += "for line in sys.argv[1:]: print('status', main(line.split()), flush=True)"
    output = python_in(bare_install, "-c", script, *commands)
    answers = output.split("status 1\n")[:-1]
    assert len(answers) == len(commands), output
    for command, answer in zip(commands, answers, strict=True):
        assert 'pip install ".[' in answer, command
