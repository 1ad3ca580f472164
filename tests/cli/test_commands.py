import sys
from pathlib import Path

import pytest

from mmscformer import extras
from mmscformer.cli import main
from mmscformer.errors import MissingDependencyError

from ..engine.toy import toy_config
from ..helpers import run, tiny_config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "train maskrcnn_scformer_l_1x_cocoo",
            "nearest bundled one is maskrcnn_scformer_l_1x_coco",
        ),
        ("train configs/fpn_scformer_s_40k_ade20k.py", "The data is missing"),
        ("train broken.py", "broken.py, line 2: NameError"),
        ("train empty.py", "needs model, train_dataloader"),
        ("train tiny.py --cfg-options lr", "takes KEY=VALUE"),
        ("train tiny.py --cfg-options model.backbone.arch=xl", "no arch 'xl'"),
        ("train tiny.py --cfg-options model.backbone.type=SCFormr", "SCFormr"),
        ("train tiny.py --launcher pytorch", "RANK is not set"),
        ("train tiny.py --pretrained nowhere.pth", "no checkpoint at"),
        ("train tiny.py --auto-scale-lr", "base_batch_size"),
        ("train tiny.py --work-dir tiny.py/below", "Not a directory"),
        ("test tiny.py nowhere.pth", "no checkpoint at"),
        ("test tiny.py tiny.py", "tiny.py is not a checkpoint"),
        ("test tiny.py tiny.py --out tiny.py", "--out takes a file for the metrics"),
    ],
)
def test_a_mistake_gives_one_message(shapes, capsys, arguments, message):
    tiny_config("seg", shapes).dump("tiny.py")
    Path("broken.py").write_text("a = 1\nb = c\n")
    Path("empty.py").touch()
    assert main(arguments.split()) == 1
    error = capsys.readouterr().err
    assert error.startswith("error: ")
    assert message in error


def test_train_ends_by_naming_the_best_checkpoint(capsys):
    best = {"default_hooks.checkpoint.save_best": "acc", "val_evaluator.scores": [(6, 0.75)]}
    toy_config("iter", best).dump("toy.py")
    assert main(["train", "toy.py"]) == 0
    named, _, command = capsys.readouterr().out.splitlines()[-3:]
    path = Path("run/best_acc_iter_6.pth").absolute()
    assert "acc (0.75)" in named
    assert str(path) in named
    assert str(path) in command


def test_env(capsys):
    import mmdet

    assert main(["env"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["mmdet"].split()[0] == mmdet.__version__
    assert lines["ops"].startswith("fallback" if "lite" in lines["mmcv"] else "compiled")


@pytest.mark.process
def test_nothing_is_printed_after_a_command_that_imported_triton():
    code = "import torchvision; from mmscformer.cli import main; main(['env']); print('end')"
    assert run(sys.executable, "-u", "-c", code).endswith("\nend\n")


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(MissingDependencyError, match=r'pip install "\.\[hub\]"'):
        extras.require("safetensors")
    with pytest.raises(ModuleNotFoundError):
        extras.require("not_one_of_ours")


def test_opencv_whose_library_cannot_load_gets_the_remedy(monkeypatch, tmp_path):
    Path("cv2.abi3.so").write_text("The loader fails on this, as it does without libGL.")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv2")
    with pytest.raises(MissingDependencyError, match="opencv-python-headless"):
        extras.require("cv2")


def test_a_command_that_lacks_a_package_names_the_extra(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "mmscformer.apis.init.segmentor", raising=False)
    for name in [name for name in sys.modules if name.startswith("mmscformer.seg")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mmseg.datasets", None)
    assert main("init semantic --train-images a --train-masks b -o c.py".split()) == 1  # noqa: SIM905
    assert 'pip install ".[seg]"' in capsys.readouterr().err


def test_a_base_from_an_absent_toolbox_names_the_extra(monkeypatch, capsys):
    def absent(package):
        raise ImportError("Any message.")

    monkeypatch.setattr("mmengine.config.config.is_installed", absent)
    monkeypatch.setattr("mmengine.config.config.get_installed_path", absent)
    monkeypatch.setitem(sys.modules, "mmdet", None)
    Path("base.py").write_text("_base_ = ['mmdet::_base_/default_runtime.py']")
    Path("mine.py").write_text('_base_ = "./base.py"')
    assert main(["train", "mine.py"]) == 1
    assert 'pip install ".[det]"' in capsys.readouterr().err


def test_a_data_root_one_folder_too_high_names_the_right_one(shared_data, capsys):
    command = ["train", "fpn_scformer_xxs_40k_ade20k", "--data-root", str(shared_data / "ade")]
    assert main(command) == 1
    assert f"--data-root {shared_data}/ade/ADEChallengeData2016\n" in capsys.readouterr().err
