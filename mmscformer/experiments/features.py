"""The ``analyze`` command: spectra, channel redundancy, t-SNE and Grad-CAM of feature maps."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from sklearn.manifold import TSNE
from torch import Tensor, nn

from ..backbones.registered import StagedBackbone
from ..backbones.scformer import SpatialCoordinationAttention
from ..console import with_progress
from ..data.drawing import check_overwrite_images
from ..data.images import read_image
from ..data.inputs import find_inputs
from ..data.validation import raising_data_errors
from ..engine.config import ConfigSource
from ..errors import ConfigError, DataError
from ..extras import require
from ..fileio import PathLike, check_overwrite, expands_home, path_list
from .feature_plots import VIEW_TITLES, Panel, draw_grad_cam, draw_views
from .loaded_model import LoadedModel, load_model_or_timm

FIGURES = (*VIEW_TITLES, "inside_sca", "grad_cam")
_SHORT_TITLES = {"spectrum": "spectrum", "mutual_information": "redundancy", "tsne": "t-SNE"}
_MAX_BINS = 16
_MAX_SAMPLES = 20_000  # The mutual information is estimated from at most this many pixels.
_MAX_IMAGES = 64
_MAX_CAM_IMAGES = 8
Views = Mapping[str, Callable[[Tensor], np.ndarray]]
Arrays = dict[str, np.ndarray]


def spectrum(feature: Tensor) -> np.ndarray:
    """Return ``log(1 + mean power)``, as (height, width) with zero frequency at the centre."""
    power = torch.fft.fft2(feature.double()).abs().square().mean((0, 1))
    return torch.fft.fftshift(power).log1p().numpy()


def _scaled_channels(feature: Tensor) -> Tensor:
    """Return (channels, values), with each channel min-max scaled to [0, 1]."""
    values = feature.transpose(0, 1).flatten(1).double()
    low, high = values.aminmax(dim=1, keepdim=True)
    return (values - low) / (high - low).clamp_min(1e-30)


def binned(feature: Tensor) -> tuple[Tensor, int]:
    """Return each channel's values as bin indices, and the number of bins."""
    values = _scaled_channels(feature)
    if values.shape[1] > _MAX_SAMPLES:
        chosen = torch.randperm(values.shape[1], generator=torch.Generator().manual_seed(0))
        values = values[:, chosen[:_MAX_SAMPLES]]
    # Keep about five values per cell of the joint histogram, or noise would look like redundancy.
    bins = max(2, min(_MAX_BINS, math.isqrt(values.shape[1] // 5)))
    return (values * bins).long().clamp_max(bins - 1), bins


def mutual_information(feature: Tensor) -> np.ndarray:
    """Return the mutual information between each pair of binned channels, in nats.

    It equals scikit-learn's ``mutual_info_score``, which would take minutes pair by pair.
    """
    labels, bins = binned(feature)
    channels, count = labels.shape
    one_hot = F.one_hot(labels, bins).transpose(1, 2).reshape(-1, count).float()
    rows = []
    for chunk in one_hot.split(32 * bins):
        joint = (chunk @ one_hot.T).view(-1, bins, channels, bins).double() / count
        rows.append(torch.special.entr(joint).sum((1, 3)))
    joint_entropy = torch.cat(rows)
    entropy = joint_entropy.diagonal()
    return (entropy[:, None] + entropy - joint_entropy).clamp_min(0).numpy()


def channel_tsne(feature: Tensor, seed: int = 0) -> np.ndarray:
    """Return a t-SNE embedding of shape (channels, 3), with one point per channel."""
    values = _scaled_channels(feature).numpy()
    if len(values) < 2 or (values == values[0]).all():
        return np.zeros((len(values), 3))
    # The exact method is the quicker one for a few hundred points in three dimensions.
    tsne = TSNE(
        3,
        perplexity=min(30.0, max(1.0, (len(values) - 1) / 3)),
        learning_rate=max(10.0, len(values) / 12),
        init="random",
        method="exact",
        random_state=seed,
    )
    return tsne.fit_transform(values)


class FeatureHooks:
    """Reads the features of a model's stages. For timm, these are the last four feature maps."""

    def __init__(self, loaded: LoadedModel, block: int = -1) -> None:
        self.loaded, self.block = loaded, block
        self.network: Any = loaded.backbone.model
        self.is_ours = isinstance(loaded.backbone.model, StagedBackbone)
        listed = getattr(self.network, "feature_info", [])
        self._levels = [level["module"] for level in getattr(listed, "info", listed)][-4:]
        self.num_stages: int = (
            getattr(self.network, "num_stages", 0) if self.is_ours else len(self._levels)
        )
        if not self.num_stages:
            raise ConfigError(f"{loaded.name} has no SCFormer, IFormer or timm feature_info.")

    def _block(self, stage: int) -> Any:
        if not 0 <= stage < self.num_stages:
            raise ConfigError(f"{self.loaded.name} has stages 0 to {self.num_stages - 1} only.")
        if not self.is_ours:
            return self.network.get_submodule(self._levels[stage])
        blocks = self.network.blocks_of(stage)
        if not -len(blocks) <= self.block < len(blocks):
            raise ConfigError(
                f"Stage {stage} of {self.loaded.name} has blocks 0 to {len(blocks) - 1}, and no "
                f"block {self.block}. Choose another --block or --stage."
            )
        return blocks[self.block]

    def _as_feature_map(self, output: Tensor) -> Tensor:
        if output.ndim == 3:  # A transformer's tokens, after any class token.
            side = math.isqrt(output.shape[1] - getattr(self.network, "num_prefix_tokens", 0))
            return output[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        is_channels_last = str(getattr(self.network, "output_fmt", "")).endswith("NHWC")
        return output.permute(0, 3, 1, 2) if is_channels_last else output

    @torch.no_grad()
    def _capture(self, modules: Mapping[Any, nn.Module], images: Tensor) -> dict[Any, Any]:
        """Return each module's input and a copy of its output, which later layers may overwrite."""
        seen = {}

        def recorder(key: object) -> Callable[..., None]:
            return lambda _, inputs, output: seen.update({key: (inputs[0], output.clone())})

        handles = [module.register_forward_hook(recorder(key)) for key, module in modules.items()]
        try:
            self.loaded.backbone(images)
        finally:
            for handle in handles:
                handle.remove()
        return seen

    def _title(self, stage: int) -> str:
        if not self.is_ours:
            return f"stage {stage}, after {self._levels[stage]}"
        return f"stage {stage}, mixer {self.block % len(self.network.blocks_of(stage))}"

    def features(self, stages: list[int], images: Tensor) -> dict[str, Tensor]:
        """Return a feature map per stage, by title: the mixer's output, or a timm stage's."""
        blocks = {stage: self._block(stage) for stage in stages}
        if self.is_ours:
            blocks = {stage: block.mixer for stage, block in blocks.items()}
        seen = self._capture(blocks, images)
        return {self._title(stage): self._as_feature_map(seen[stage][1]) for stage in stages}

    def inside_sca(self, stage: int, images: Tensor) -> dict[str, Tensor]:
        """Return the intermediate tensors of the block's SCA, or {} if it has another mixer."""
        sca = getattr(self._block(stage), "mixer", None)
        if not isinstance(sca, SpatialCoordinationAttention):
            return {}
        pools = zip(sca.descriptors.windows, sca.descriptors.projs, strict=True)
        parts = {f"{rows}x{columns} descriptor": proj for (rows, columns), proj in pools}
        seen = self._capture({"sca": sca, "V": sca.value, **parts}, images)
        x, output = seen["sca"]
        value = seen["V"][1]
        descriptors = {name: seen[name][1] for name in parts}
        mixed = sca.attend(sca.attention(x), value)
        return {"input": x, **descriptors, "V": value, "Y": mixed, "output": output}

    def grad_cam(self, stage: int, images: Tensor) -> dict[str, np.ndarray]:
        """Return heatmaps at the block's output, their classes, and the images' cosine similarity.

        A classifier's heatmap is for its top class. For other models the class is -1, and the
        heatmap is for the norm of the pooled last feature map.
        """
        block = self._block(stage)
        classifier = self.loaded.classifier
        pooled = self._as_feature_map(self._capture({0: block}, images)[0][1]).mean((2, 3))
        model = classifier or _PooledNorm(self.loaded.backbone)
        if getattr(self.network, "num_prefix_tokens", 0):
            # Only the class token leaves the last block, so the others get no gradient there.
            block = getattr(block, "norm1", block)
        maps, classes = [], []
        with require("pytorch_grad_cam").GradCAM(model, [block], self._as_feature_map) as cam:
            for image in images:
                maps.append(cam(image[None].clone().requires_grad_(), targets=None)[0])
                classes.append(int(cam.outputs.argmax()) if classifier else -1)
        similarity = F.normalize(pooled) @ F.normalize(pooled).T
        return dict(cam=np.stack(maps), classes=np.array(classes), similarity=similarity.numpy())


class _PooledNorm(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        pooled = features[-1].mean((2, 3)) if isinstance(features, tuple) else features
        return pooled.norm(dim=1, keepdim=True)


@expands_home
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
    """Plot the feature analyses, and return the PNGs' paths. Each one's data is in an .npz.

    Args:
        model: A config; or, without ``checkpoint``, a checkpoint alone or a timm model's name.
        checkpoint: A path, a URL or hf://owner/repo/file.
        images: Files, folders and globs, with at most 64 images. Grad-CAM shows the first 8.
        out_dir: The folder for the figures.
        compare: timm models to plot beside ``model``.
        stages: Stage indices, from 0. By default all. inside_sca uses the first of them that has
            an SCA, and grad_cam uses the last.
        block: The block's index in each stage of an SCFormer or IFormer; -1 is the last.
        figures: Names from ``FIGURES``. By default all that apply.
        size: The side of the square that each image is cropped and resized to.
        seed: The random seed for t-SNE.
        cfg_options: Overrides for the config, by dotted key.
    """
    unknown = [name for name in figures if name not in FIGURES]
    if unknown:
        raise ConfigError(f"There is no figure {unknown[0]!r}. Use {', '.join(FIGURES)}.")
    loaded_models = [load_model_or_timm(model, checkpoint, cfg_options)]
    loaded_models += [load_model_or_timm(name, None) for name in compare]
    names, pixels = _read_images(images, size)
    batch = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    models = {loaded.name: FeatureHooks(loaded, block) for loaded in loaded_models}
    stages = list(stages or range(min(hooks.num_stages for hooks in models.values())))
    features = {name: hooks.features(stages, batch) for name, hooks in models.items()}
    first = next(iter(models.values()))
    for sca_stage in stages:
        parts = first.inside_sca(sca_stage, batch)
        if parts:
            break
    if "inside_sca" in figures and not parts:
        raise ConfigError("No chosen block has an SCA. In SCFormer, the odd-numbered ones do.")

    views: Views = {
        "spectrum": spectrum,
        "mutual_information": mutual_information,
        "tsne": partial(channel_tsne, seed=seed % 2**32),
    }
    out = Path(out_dir)
    out.mkdir(parents=True, exist_ok=True)
    wanted = figures or [name for name in FIGURES if parts or name != "inside_sca"]
    paths = [out / f"{name}.png" for name in wanted]
    check_overwrite_images(paths)
    for path in paths:
        check_overwrite(path.with_suffix(".npz"), lambda npz: npz.with_suffix(".png").exists())
    for path in with_progress(paths, "Drawing"):
        if path.stem == "grad_cam":
            arrays = _plot_grad_cam(path, models, stages[-1], names, batch)
        elif path.stem == "inside_sca":
            title = f"Inside an SCA of {first.loaded.name}, stage {sca_stage}"
            arrays = _plot_inside_sca(path, title, parts, views)
        else:
            arrays = _plot_stages(path, features, views)
        np.savez(path.with_suffix(".npz"), **arrays)  # type: ignore[arg-type]
    return paths


def _read_images(images: PathLike | Iterable[PathLike], size: int) -> tuple[list[str], np.ndarray]:
    found, empty = find_inputs(path_list(images))
    if empty or not found:
        raise DataError(f"There are no images at {', '.join(empty) or 'all'}. Check the paths.")
    if len(found) > _MAX_IMAGES:
        raise ConfigError(f"analyze takes up to {_MAX_IMAGES} images, not {len(found)}.")
    squares = []
    for path in found:
        with raising_data_errors(path):
            image = Image.fromarray(read_image(path)[..., ::-1])
        squares.append(np.asarray(ImageOps.fit(image, (size, size))))
    return [path.name for path in found], np.stack(squares)


def _plot_stages(path: Path, features: Mapping[str, Mapping[str, Tensor]], views: Views) -> Arrays:
    view = path.stem
    arrays = {
        name: {f"{name}: {title}": views[view](feature) for title, feature in by_stage.items()}
        for name, by_stage in features.items()
    }
    columns = [
        [(view, values, key.replace(": ", "\n")) for key, values in by_title.items()]
        for by_title in arrays.values()
    ]
    if len(columns) == 1:  # A single model's stages are laid out two per row.
        rows: Sequence[Sequence[Panel]] = [
            columns[0][i : i + 2] for i in range(0, len(columns[0]), 2)
        ]
    else:
        rows = list(zip(*columns, strict=True))
    draw_views(path, VIEW_TITLES[view], rows)
    return {key: values for by_title in arrays.values() for key, values in by_title.items()}


def _plot_inside_sca(path: Path, title: str, parts: Mapping[str, Tensor], views: Views) -> Arrays:
    rows = [
        [(view, measure(part), f"{name}: {_SHORT_TITLES[view]}") for view, measure in views.items()]
        for name, part in parts.items()
    ]
    draw_views(path, title, rows)
    return {heading: values for row in rows for _, values, heading in row}


def _plot_grad_cam(
    path: Path, models: Mapping[str, FeatureHooks], stage: int, names: Sequence[str], images: Tensor
) -> Arrays:
    names, images = names[:_MAX_CAM_IMAGES], images[:_MAX_CAM_IMAGES]
    results = {}
    for name, hooks in models.items():
        result = hooks.grad_cam(stage, images)
        results[name] = result, [hooks.loaded.caption(int(label)) for label in result["classes"]]
    shown = images.permute(0, 2, 3, 1).numpy()
    draw_grad_cam(path, f"Grad-CAM at stage {stage}", shown, names, results)
    return {f"{name}: {k}": v for name, (result, _) in results.items() for k, v in result.items()}
