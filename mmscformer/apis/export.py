"""``export``: writes a trained model as ONNX, as a slim checkpoint, or as backbone weights."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..backbones.registered import StagedBackbone
from ..checkpoint.loading import arch_of
from ..checkpoint.reading import Checkpoint
from ..checkpoint.records import without_paths
from ..checkpoint.trained_on import TrainedOn
from ..checkpoint.writing import save_backbone, save_weights
from ..data.tree import listing_once
from ..engine.config import ConfigSource, load_config
from ..errors import ConfigError
from ..extras import require
from ..fileio import PathLike, check_overwrite, expands_home, output_file
from ..inference.backend import reported_threshold, weights_among
from ..inference.load_model import TrainedModel
from ..inference.opening import open_model
from ..inference.runtimes import choose_runtime
from ..inference.stored_config import as_text, prediction_config
from .export_int8 import check_int8_possible, export_int8
from .export_onnx import INPUT_DESCRIPTION, Exported, export_graph


@expands_home
@listing_once()
def export(
    config: ConfigSource,
    checkpoint: PathLike | None = None,
    output: PathLike | None = None,
    *,
    backbone: bool = False,
    fixed_size: Sequence[int] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    int8: bool = False,
    runtime: str | None = None,
    data_root: PathLike | None = None,
) -> Exported:
    """Write a checked ONNX graph, a slim checkpoint, or the backbone's weights alone.

    Call it as ``export(checkpoint, output)`` or ``export(config, checkpoint, output)``. A graph
    takes ``pixels``: float32 (batch, 3, height, width), RGB from 0 to 255.

    Args:
        config: A path, a bundled config's name, or a Config.
        checkpoint: A path, a URL or hf://owner/repo/file.
        output: An .onnx file for the graph, a .pth file for a checkpoint with only what ``predict``
            needs, or a .safetensors file for the backbone's weights.
        backbone: Export only the backbone's graph.
        fixed_size: Fix the graph's input to this (height, width), and its batch size to 1.
        cfg_options: Config overrides, by dotted key.
        int8: Calibrate on the config's training images, and score and time the graph before and
            after. It warns if more than a point is lost, or no time is gained.
        runtime: The runtime that an int8 graph is made for: 'onnxruntime' or 'openvino'.
        data_root: For int8, replaces the config's data folder.

    Raises:
        ExportError: ONNX Runtime's results differ from PyTorch's. Nothing is then written.
    """
    if output is None:
        checkpoint, output = None, checkpoint
    if output is None:
        raise ConfigError("export needs a file to write.")
    source = weights_among(config, checkpoint)
    path = output_file(output, *_IS_OURS_BY_SUFFIX)
    if path.resolve() == Path(source).resolve():
        raise ConfigError(f"The output would replace the checkpoint {path}. Choose another name.")
    suffix = path.suffix.lower()
    check_overwrite(path, _IS_OURS_BY_SUFFIX[suffix])
    if fixed_size and suffix != ".onnx":
        raise ConfigError("--fixed-size is for .onnx files. Weights take any size.")
    if backbone and suffix == ".pth":
        raise ConfigError("A .pth file holds the whole model. For --backbone, write .safetensors.")
    if int8:
        if suffix != ".onnx" or backbone:
            raise ConfigError("--int8 is for the .onnx file of a whole model, which can be scored.")
        if checkpoint is None:
            raise ConfigError(
                "--int8 calibrates and scores on your data, so give the config before the "
                "checkpoint: export CONFIG CHECKPOINT --int8 -o model.onnx"
            )
        data_cfg = load_config(config, cfg_options, data_root)
        int8_runtime = choose_runtime(runtime)
        check_int8_possible(data_cfg, int8_runtime)
        config = copy.deepcopy(data_cfg)
        cfg_options = None  # They are already applied.
    elif runtime or data_root:
        raise ConfigError("--runtime and --data-root are for --int8. Other files need neither.")
    trained = open_model(config, checkpoint, cfg_options).load()
    threshold = trained.meta.get("best_threshold", reported_threshold(source))
    if suffix == ".pth":
        _save_slim(trained, path, threshold)
        return Exported(path)
    if not isinstance(getattr(trained.model, "backbone", None), StagedBackbone):
        raise ConfigError("export needs a model whose backbone is an SCFormer or an IFormer.")
    if suffix == ".onnx":

        def write(file: Path) -> Exported:
            return export_graph(trained, file, backbone, fixed_size, threshold)

        return export_int8(data_cfg, write, path, int8_runtime) if int8 else write(path)
    meta = {key: value for key, value in trained.meta.items() if key in ("run", "iter")}
    meta = without_paths(meta) | TrainedOn.from_meta(trained.meta).to_meta()
    save_backbone(trained.model.backbone, path, float16=False, int8=False, **meta)
    return Exported(path)


def _save_slim(trained: TrainedModel, path: Path, threshold: float | None) -> None:
    try:
        settings = prediction_config(trained.cfg)
    except ConfigError as error:
        raise ConfigError(
            f"This model could not be loaded from one file: {error}. Send its config with the "
            "checkpoint."
        ) from error
    meta = dict(
        arch=arch_of(trained.model),
        classes=trained.classes,
        dataset_meta={"classes": trained.classes},  # Where the toolboxes look.
        cfg=as_text(settings),
        **TrainedOn.from_meta(trained.meta).to_meta(),
    )
    save_weights(
        trained.model.state_dict(), path, for_predicting=True, best_threshold=threshold, **meta
    )


def _is_our_graph(path: Path) -> bool:
    metadata = require("onnx").load(path, load_external_data=False).metadata_props
    description = json.dumps(INPUT_DESCRIPTION)
    return any(entry.key == "input" and entry.value == description for entry in metadata)


def _is_our_backbone(path: Path) -> bool:
    meta = Checkpoint.read(path).meta
    return "mmscformer_version" in meta and "warm_start" not in meta


_IS_OURS_BY_SUFFIX = {
    ".onnx": _is_our_graph,
    ".pth": lambda path: Checkpoint.read_metadata(path).meta.get("for_predicting", False),
    ".safetensors": _is_our_backbone,
}
