"""What the ``analyze`` command calls."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..config.reading import ConfigSource
from ..data.drawing import refuse_foreign_pictures
from ..data.findings import faults_as_errors
from ..data.inputs import find_inputs
from ..data.pictures import read_picture
from ..data.progress import with_progress
from ..errors import ConfigError, DataError
from ..files import PathLike, path_list, refuse_foreign
from ..loading.ours_or_timm import load_subject
from . import measures
from .figures import VIEW_TITLES, Panel, draw_grad_cam, draw_views
from .taps import Taps

FIGURES = (*VIEW_TITLES, "inside_sca", "grad_cam")
_SHORT_TITLES = {"spectrum": "spectrum", "mutual_information": "redundancy", "tsne": "t-SNE"}
_MAX_PICTURES, _MAX_CAM_PICTURES = 64, 8
Views = Mapping[str, Callable[[Tensor], np.ndarray]]
Numbers = dict[str, np.ndarray]


def analyze(
    model: ConfigSource,
    checkpoint: PathLike | None,
    images: PathLike | Iterable[PathLike],
    out_dir: PathLike = "analysis",
    *,
    compare: Sequence[str] = (),
    stages: Sequence[int] = (),
    block: int = -1,
    figures: Sequence[str] = (),
    size: int = 224,
    seed: int = 0,
    cfg_options: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Draw the feature analyses, and return the PNGs. Each has its numbers beside it as .npz.

    Args:
        model: A config, or without a checkpoint a timm model's name.
        checkpoint: A path, a URL or hf://owner/repo/file.
        images: Files, folders and globs: up to 64 pictures, of which Grad-CAM shows 8.
        out_dir: For the figures.
        compare: timm models to draw beside it.
        stages: From 0. By default all. inside_sca is of the first with an SCA; grad_cam, the last.
        block: In each stage of ours; -1 is the last.
        figures: Some of ``FIGURES``. By default all that apply.
        size: The side of the square that is cut from each picture.
        seed: For t-SNE.
        cfg_options: Values by dotted key.
    """
    if unknown := [name for name in figures if name not in FIGURES]:
        raise ConfigError(f"There is no figure {unknown[0]!r}. Use {', '.join(FIGURES)}.")
    subjects = [load_subject(model, checkpoint, cfg_options)]
    subjects += [load_subject(name, None) for name in compare]
    names, pixels = _read(images, size)
    pictures = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    models = {subject.name: Taps(subject, block) for subject in subjects}
    stages = list(stages or range(min(taps.num_stages for taps in models.values())))
    features = {name: taps.features(stages, pictures) for name, taps in models.items()}
    first = next(iter(models.values()))
    insides = ((stage, first.inside_sca(stage, pictures)) for stage in stages)
    sca_stage, parts = next((each for each in insides if each[1]), (0, {}))
    if "inside_sca" in figures and not parts:
        raise ConfigError("No chosen block has an SCA. In SCFormer, the odd-numbered ones do.")

    views: Views = {
        "spectrum": measures.spectrum,
        "mutual_information": measures.mutual_information,
        "tsne": partial(measures.channel_tsne, seed=seed % 2**32),
    }
    (out := Path(out_dir).expanduser()).mkdir(parents=True, exist_ok=True)
    wanted = figures or [name for name in FIGURES if parts or name != "inside_sca"]
    paths = [out / f"{name}.png" for name in wanted]
    refuse_foreign_pictures(paths)
    for path in paths:
        refuse_foreign(
            path.with_suffix(".npz"), lambda numbers: numbers.with_suffix(".png").exists()
        )
    for path in with_progress(paths, "Drawing"):
        if path.stem == "grad_cam":
            numbers = _grad_cam(path, models, stages[-1], names, pictures)
        elif path.stem == "inside_sca":
            title = f"Inside an SCA of {first.subject.name}, stage {sca_stage}"
            numbers = _inside_sca(path, title, parts, views)
        else:
            numbers = _by_stage(path, features, views)
        np.savez(path.with_suffix(".npz"), **numbers)  # type: ignore[arg-type]
    return paths


def _read(images: PathLike | Iterable[PathLike], size: int) -> tuple[list[str], np.ndarray]:
    found, empty = find_inputs(path_list(images))
    if empty or not found:
        raise DataError(f"There are no pictures at {', '.join(empty) or 'all'}. Give some.")
    if len(found) > _MAX_PICTURES:
        raise ConfigError(f"analyze takes up to {_MAX_PICTURES} pictures, not {len(found)}.")
    squares = []
    for path in found:
        with faults_as_errors(path):
            picture = Image.fromarray(read_picture(path)[..., ::-1])
        squares.append(np.asarray(ImageOps.fit(picture, (size, size))))
    return [path.name for path in found], np.stack(squares)


def _by_stage(path: Path, features: Mapping[str, Mapping[str, Tensor]], views: Views) -> Numbers:
    view = path.stem
    numbers = {
        name: {f"{name}: {place}": views[view](each) for place, each in by_stage.items()}
        for name, by_stage in features.items()
    }
    columns = [
        [(view, values, key.replace(": ", "\n")) for key, values in each.items()]
        for each in numbers.values()
    ]
    if len(columns) == 1:  # One model's stages make a square.
        rows: Sequence[Sequence[Panel]] = [
            columns[0][i : i + 2] for i in range(0, len(columns[0]), 2)
        ]
    else:
        rows = list(zip(*columns, strict=True))
    draw_views(path, VIEW_TITLES[view], rows)
    return {key: values for each in numbers.values() for key, values in each.items()}


def _inside_sca(path: Path, title: str, parts: Mapping[str, Tensor], views: Views) -> Numbers:
    rows = [
        [(view, measure(part), f"{name}: {_SHORT_TITLES[view]}") for view, measure in views.items()]
        for name, part in parts.items()
    ]
    draw_views(path, title, rows)
    return {heading: values for row in rows for _, values, heading in row}


def _grad_cam(
    path: Path, models: Mapping[str, Taps], stage: int, names: Sequence[str], pictures: Tensor
) -> Numbers:
    names, pictures = names[:_MAX_CAM_PICTURES], pictures[:_MAX_CAM_PICTURES]
    results = {}
    for name, taps in models.items():
        result = taps.grad_cam(stage, pictures)
        results[name] = result, [taps.subject.caption(int(label)) for label in result["classes"]]
    shown = pictures.permute(0, 2, 3, 1).numpy()
    draw_grad_cam(path, f"Grad-CAM at stage {stage}", shown, names, results)
    return {f"{name}: {k}": v for name, (result, _) in results.items() for k, v in result.items()}
