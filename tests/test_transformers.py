"""mmpretrain beside a transformers that its multimodal models do or do not support."""

import sys

import pytest

from mmscformer import load_config
from mmscformer.errors import ConfigError, UserError

from .helpers import run

TOP_LEVEL = """
from .models.auto.auto_factory import _BaseAutoModelClass

def __getattr__(name):
    if not name[0].isupper():
        raise AttributeError(name)
    return type(name, (_BaseAutoModelClass,), {})
"""
REMOVED = "apply_chunking_to_forward = find_pruneable_heads_and_indices = prune_linear_layer = 0"
JOBS = """
import sys
for name in ("maskrcnn_scformer_l_1x_coco", "fpn_scformer_l_40k_ade20k", "scformer_s_300e_in1k"):
    mmscformer.load_config(name)
import mmscformer.reid
import transformers
print("started beside", transformers.BertModel.__name__)
"""


def install_transformers(folder, version, modeling_utils=""):
    """Write a stand-in with a release's version and top-level names."""
    files = {
        f"transformers-{version}.dist-info/METADATA": f"Name: transformers\nVersion: {version}\n",
        "transformers/__init__.py": TOP_LEVEL,
        "transformers/modeling_utils.py": modeling_utils,
        "transformers/models/auto/auto_factory.py": (
            "class _BaseAutoModelClass: from_pretrained = from_config = None"
        ),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.process
@pytest.mark.parametrize("imports", ["mmscformer", "transformers, mmpretrain.utils, mmscformer"])
def test_every_task_starts_beside_transformers_5(tmp_path, imports):
    install_transformers(tmp_path, "5.0.0")
    output = run(sys.executable, "-c", f"import {imports}{JOBS}")
    assert "started beside BertModel" in output


@pytest.mark.process
def test_a_supported_transformers_keeps_the_multimodal_models(tmp_path):
    install_transformers(tmp_path, "4.46.0", REMOVED)
    script = "import mmscformer, mmpretrain.utils as u; print('on:', u.dependency.WITH_MULTIMODAL)"
    assert "on: True" in run(sys.executable, "-c", script)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("class Model(None): pass", "TypeError"),
        ("from os import removed", "ImportError: cannot import name 'removed'"),
    ],
)
def test_a_failing_import_is_not_blamed_on_the_config(tmp_path, monkeypatch, source, reason):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "outer_library.py").write_text("import inner_library")
    (tmp_path / "inner_library.py").write_text(source)
    (tmp_path / "mine.py").write_text("custom_imports = dict(imports=['outer_library'])")
    with pytest.raises(UserError, match=rf"^Cannot import inner_library .*line 1\): {reason}"):
        load_config("mine.py")


def test_a_mistyped_import_is_blamed_on_the_config(tmp_path):
    (tmp_path / "mine.py").write_text("custom_imports = dict(imports=['mistyped'])")
    with pytest.raises(ConfigError, match=r"Cannot read the config .*mistyped"):
        load_config("mine.py")
