"""A classifier's accuracy under corruptions, domain shifts and attacks."""

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..checkpoint.records import RunRecord
from ..console import with_progress
from ..data.class_labels import folder_names, labelled_images
from ..data.classes import are_wordnet_ids, is_imagenet, wnids
from ..data.images import read_image
from ..data.validation import IssueLog, raise_errors, raising_data_errors
from ..device import checked_device
from ..engine.config import ConfigSource
from ..errors import ConfigError, DataError
from ..extras import require
from ..fileio import PathLike, expands_home, output_file, write_json
from ..text import format_table
from .loaded_model import load_model_or_timm

Classifier = Callable[[Tensor], Tensor]
RADIUS = 1 / 255  # The attacks' L-infinity budget.
SIDE, RESIZED_SIDE = 224, 256
SEVERITIES = ("1", "2", "3", "4", "5")
VALIDATION_IMAGES = 50_000  # Each corruption and severity of ImageNet-C has as many.
# AlexNet's mean error on each corruption, from Hendrycks and Dietterich (2019).
ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}
# Each dataset's title, its published size, and whether the logits are masked to its 200 classes.
_SHIFTS = {
    "imagenet_a": ("ImageNet-A", 7_500, True),
    "imagenet_r": ("ImageNet-R", 30_000, True),
    "imagenet_sketch": ("ImageNet-Sketch", 50_889, False),
}


def _attack_step(
    model: Classifier, start: Tensor, clean: Tensor, labels: Tensor, step: float
) -> Tensor:
    start = start.detach().requires_grad_()
    with torch.enable_grad():
        loss = F.cross_entropy(model(start), labels, reduction="sum")
    (gradient,) = torch.autograd.grad(loss, start)
    moved = start.detach() + step * gradient.sign()
    return moved.clamp(clean - RADIUS, clean + RADIUS).clamp(0, 1)


def fgsm(model: Classifier, images: Tensor, labels: Tensor) -> Tensor:
    return _attack_step(model, images, images, labels, RADIUS)


def pgd(model: Classifier, images: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
    """Attack with five steps of half the radius, from a uniformly random point in the ball."""
    noise = torch.rand(images.shape, generator=generator).to(images) * 2 - 1
    attacked = (images + RADIUS * noise).clamp(0, 1)
    for _ in range(5):
        attacked = _attack_step(model, attacked, images, labels, RADIUS / 2)
    return attacked


def output_wnids(classes: Sequence[str] | None, outputs: int) -> list[str]:
    """Return the WordNet id of each of a model's outputs."""
    if classes and are_wordnet_ids(classes):
        return list(classes)
    if is_imagenet(classes, outputs):
        return wnids()
    raise ConfigError(
        f"The robustness sets are labelled with ImageNet's classes, and this model's {outputs} "
        "classes are not those. Give a model trained on ImageNet, or on some of its folders."
    )


class ClassFolderImages(Dataset[tuple[Tensor, int]]):
    """Reads ``<root>/<wnid>/<image>`` as 224x224 8-bit RGB. Labels index into ``classes``."""

    def __init__(self, root: Path, classes: Sequence[str], resize: bool = True) -> None:
        issues = IssueLog(root)
        self.samples = labelled_images(root, classes, issues)
        raise_errors(issues)
        self.root, self.resize = root, resize

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        name, label = self.samples[index]
        path = self.root / name
        with raising_data_errors(path):
            # The published figures were measured on the stored pixels, whatever EXIF says.
            image = Image.fromarray(read_image(path, ignore_exif=True)[..., ::-1])
        transforms = require("torchvision.transforms.functional")
        if self.resize:
            image = transforms.resize(image, RESIZED_SIDE, transforms.InterpolationMode.BICUBIC)
            image = transforms.center_crop(image, SIDE)
        elif image.size != (SIDE, SIDE):
            raise DataError(
                f"{path} is {image.width}x{image.height}, and ImageNet-C's images are "
                f"{SIDE}x{SIDE}. Give the published set, not its Tiny or 299-pixel form."
            )
        return transforms.pil_to_tensor(image), label


def corruption_folders(root: Path) -> dict[str, dict[str, Path]]:
    """Return ImageNet-C's folders by corruption and severity.

    A corruption may be in ``root``, or one level down as the archives unpack (blur/, noise/ ...).
    """
    parents = [root, *(root / name for name in folder_names(root) if name not in ALEXNET_ERRORS)]
    found: dict[str, dict[str, Path]] = {}
    for name in ALEXNET_ERRORS:
        for severity in SEVERITIES:
            candidates = [parent / name / severity for parent in parents]
            folder = next((path for path in candidates if path.is_dir()), None)
            if folder:
                found.setdefault(name, {})[severity] = folder
    if not found:
        raise DataError(
            f"{root} holds none of ImageNet-C's 15 corruptions. Expected "
            "<corruption>/<1..5>/<wnid>/<image>, such as gaussian_noise/1/n01440764/."
        )
    return found


@dataclass
class RobustnessReport:
    """A classifier's robustness scores. ``str()`` formats them as a table.

    Attributes:
        model: The model's name.
        weights: A digest of its weights.
        run: The record of the training run, if the checkpoint has one.
        scores: For each test, its ``title``, ``metric``, ``value`` in per cent, number of images
            (``pictures``) and ``complete``, which is true if the whole published dataset was
            scored against 1,000 classes.
        corruptions: ImageNet-C's top-1 error in per cent, by corruption and severity.
    """

    model: str
    weights: str
    run: RunRecord | None
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    corruptions: dict[str, dict[str, float]] = field(default_factory=dict)

    def add(
        self, key: str, title: str, metric: str, value: float, size: int, complete: bool
    ) -> None:
        self.scores[key] = dict(
            title=title, metric=metric, value=value, pictures=size, complete=complete
        )

    def __str__(self) -> str:
        extent = {True: "whole", False: "partial"}
        rows = [
            (s["title"], s["metric"], f"{s['value']:.1f}", s["pictures"], extent[s["complete"]])
            for s in self.scores.values()
        ]
        return format_table(["test", "metric", "%", "images", "set"], rows)


@expands_home
def score_robustness(
    model: ConfigSource,
    checkpoint: PathLike | None = None,
    *,
    imagenet_c: PathLike | None = None,
    imagenet_a: PathLike | None = None,
    imagenet_r: PathLike | None = None,
    imagenet_sketch: PathLike | None = None,
    attack: PathLike | None = None,
    out: PathLike | None = None,
    batch_size: int = 32,
    workers: int | None = None,
    seed: int = 0,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> RobustnessReport:
    """Score a classifier on whichever sets are given. docs/analysis.md has the protocols.

    Args:
        model: A config; or, without ``checkpoint``, a checkpoint alone or a timm model's name.
        checkpoint: A path, a URL or hf://owner/repo/file.
        imagenet_c: The folder of ``<corruption>/<1..5>/<wnid>/``.
        imagenet_a: The folder of ``<wnid>/``.
        imagenet_r: The folder of ``<wnid>/``.
        imagenet_sketch: The folder of ``<wnid>/``.
        attack: ImageNet's validation folder, to score clean and under FGSM and PGD.
        out: A .json file for the report. Scores that it already has for these weights are kept.
        batch_size: The number of images per batch.
        workers: The number of data loader workers. By default 8 for a GPU, and 0 for a CPU.
        seed: The random seed for PGD's starting points.
        device: By default a GPU if there is one, else the CPU.
        cfg_options: Overrides for the config, by dotted key.
    """
    shifts = dict(imagenet_a=imagenet_a, imagenet_r=imagenet_r, imagenet_sketch=imagenet_sketch)
    if not any([imagenet_c, attack, *shifts.values()]):
        raise ConfigError(
            "Give one or more of --imagenet-c, --imagenet-a, --imagenet-r, --imagenet-sketch and "
            "--attack, each with its folder."
        )
    path = output_file(out, ".json") if out else None
    target = checked_device(device)
    loaded = load_model_or_timm(model, checkpoint, cfg_options)
    if loaded.classifier is None:
        raise ConfigError(f"robustness scores classifiers, and {loaded.name} is not one.")
    classes = output_wnids(loaded.classes, loaded.outputs)
    if workers is None:
        workers = 0 if target.type == "cpu" else 8
    evaluator = _Evaluator(
        loaded.classifier.to(target), classes, target, batch_size, max(workers, 0), seed
    )
    report = RobustnessReport(loaded.name, _digest(loaded.classifier), loaded.run)
    if path and path.exists():
        _load_saved_scores(report, path)

    # List every dataset before scoring any, so that a wrong folder is reported at once.
    tests = [evaluator.shift(key, Path(root)) for key, root in shifts.items() if root]
    if imagenet_c:
        tests.append(evaluator.corruptions(Path(imagenet_c)))
    if attack:
        tests.append(evaluator.under_attack(Path(attack)))
    for test in tests:
        try:
            test(report)
        finally:  # ImageNet-C takes hours, so keep its partial results after an error.
            if path:
                write_json(path, asdict(report))
    return report


def _digest(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _load_saved_scores(report: RobustnessReport, path: Path) -> None:
    try:
        saved = RobustnessReport(**json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        saved = None
    if saved is None or saved.weights != report.weights:
        raise ConfigError(f"{path} does not hold this model's scores. Choose another --out.")
    report.scores, report.corruptions = saved.scores, saved.corruptions


@dataclass
class _Evaluator:
    """Each public method lists a dataset, and returns a function that scores it into a report."""

    model: Classifier
    classes: Sequence[str]
    device: torch.device
    batch_size: int
    workers: int
    seed: int

    def _is_complete(self, images: ClassFolderImages, published: int) -> bool:
        return len(images) == published and len(self.classes) == 1000

    def shift(self, key: str, root: Path) -> Callable[[RobustnessReport], None]:
        title, published, is_masked = _SHIFTS[key]
        members = set(wnids(key) if is_masked else self.classes)
        kept = [label for label, wnid in enumerate(self.classes) if wnid in members]
        try:
            images = ClassFolderImages(root, [self.classes[label] for label in kept])
        except DataError as error:
            raise DataError(f"As {title}, for this model: {error}") from error

        def test(report: RobustnessReport) -> None:
            top1 = self._accuracies(images, lambda x: self.model(x)[:, kept], title)["clean"]
            report.add(key, title, "top-1", top1, len(images), self._is_complete(images, published))

        return test

    def under_attack(self, root: Path) -> Callable[[RobustnessReport], None]:
        images = ClassFolderImages(root, self.classes)

        def test(report: RobustnessReport) -> None:
            scores = self._accuracies(images, self.model, "Attacking", attack=True)
            is_complete = self._is_complete(images, VALIDATION_IMAGES)
            for key, title in (("clean", "No attack"), ("fgsm", "FGSM"), ("pgd", "PGD")):
                report.add(key, title, "top-1", scores[key], len(images), is_complete)

        return test

    def corruptions(self, root: Path) -> Callable[[RobustnessReport], None]:
        folders = corruption_folders(root)

        def test(report: RobustnessReport) -> None:
            size = complete_folders = 0
            report.corruptions = {}
            report.scores.pop("imagenet_c", None)
            for name, severities in folders.items():
                for severity, folder in severities.items():
                    # Listed one at a time: the whole set has 3.75 million files.
                    images = ClassFolderImages(folder, self.classes, resize=False)
                    top1 = self._accuracies(images, self.model, f"{name} {severity}")["clean"]
                    report.corruptions.setdefault(name, {})[severity] = 100 - top1
                    size += len(images)
                    complete_folders += self._is_complete(images, VALIDATION_IMAGES)
            is_complete = complete_folders == len(ALEXNET_ERRORS) * len(SEVERITIES)
            ratios = [
                fmean(errors.values()) / ALEXNET_ERRORS[name]
                for name, errors in report.corruptions.items()
            ]
            metric = "mCE" if is_complete else "partial CE"
            report.add("imagenet_c", "ImageNet-C", metric, fmean(ratios), size, is_complete)

        return test

    @torch.no_grad()
    def _accuracies(
        self, images: ClassFolderImages, model: Classifier, title: str, attack: bool = False
    ) -> dict[str, float]:
        # A fork server, Python 3.14's default, would run the caller's script again in each worker.
        start_method = "fork" if self.workers and sys.platform == "linux" else None
        loader: Any = DataLoader(
            images, self.batch_size, num_workers=self.workers, multiprocessing_context=start_method
        )
        generator = torch.Generator().manual_seed(self.seed)
        correct: Counter[str] = Counter()
        for batch, labels in with_progress(loader, title):
            clean, labels = batch.to(self.device) / 255, labels.to(self.device)
            versions: dict[str, Tensor] = {"clean": clean}
            if attack:
                versions["fgsm"] = fgsm(model, clean, labels)
                versions["pgd"] = pgd(model, clean, labels, generator)
            for key, version in versions.items():
                correct[key] += int((model(version).argmax(1) == labels).sum())
        return {key: 100 * count / len(images) for key, count in correct.items()}
