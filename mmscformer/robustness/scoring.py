"""What the ``robustness`` command calls."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..compat.device import checked_device
from ..config.reading import ConfigSource
from ..data.progress import with_progress
from ..data.tables import format_table
from ..errors import ConfigError, DataError
from ..files import PathLike, output_file, write_json
from ..loading.ours_or_timm import load_subject
from ..weights.records import RunRecord
from . import attacks, sets

# Each set's title, published size, and whether only its own 200 logits count.
_SHIFTS = {
    "imagenet_a": ("ImageNet-A", 7_500, True),
    "imagenet_r": ("ImageNet-R", 30_000, True),
    "imagenet_sketch": ("ImageNet-Sketch", 50_889, False),
}


@dataclass
class RobustnessReport:
    """``str()`` of it is the table that the command prints.

    Attributes:
        model: What was scored.
        weights: A digest of its weights.
        run: The record of the training run, if the checkpoint has one.
        scores: By test: its ``title``, ``metric``, ``value`` in per cent, number of ``pictures``,
            and whether it is ``complete``: the whole published set, against 1,000 classes.
        corruptions: ImageNet-C's top-1 error in per cent, by corruption and severity.
    """

    model: str
    weights: str
    run: RunRecord | None
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    corruptions: dict[str, dict[str, float]] = field(default_factory=dict)

    def add(self, key: str, title: str, metric: str, value: float, size: int, whole: bool) -> None:
        self.scores[key] = dict(
            title=title, metric=metric, value=value, pictures=size, complete=whole
        )

    def __str__(self) -> str:
        extent = {True: "whole", False: "partial"}
        rows = [
            (s["title"], s["metric"], f"{s['value']:.1f}", s["pictures"], extent[s["complete"]])
            for s in self.scores.values()
        ]
        return format_table(["test", "metric", "%", "pictures", "set"], rows)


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
    """Score a classifier on whichever sets are given. docs/imagenet.md has the protocols.

    Args:
        model: A config, or without a checkpoint a timm model's name.
        checkpoint: A path, a URL or hf://owner/repo/file.
        imagenet_c: The folder of ``<corruption>/<1..5>/<wnid>/``.
        imagenet_a: The folder of ``<wnid>/``.
        imagenet_r: The same.
        imagenet_sketch: The same.
        attack: ImageNet's validation folder, to score as it is and under FGSM and PGD.
        out: A .json file for the report. It keeps the same weights' earlier scores.
        batch_size: Pictures at a time.
        workers: Processes that read pictures. By default 8 for a GPU, and none for a CPU.
        seed: For PGD's starting points.
        device: By default a GPU if there is one, else the CPU.
        cfg_options: Values by dotted key.
    """
    shifts = dict(imagenet_a=imagenet_a, imagenet_r=imagenet_r, imagenet_sketch=imagenet_sketch)
    if not any([imagenet_c, attack, *shifts.values()]):
        raise ConfigError(
            "Give one or more of --imagenet-c, --imagenet-a, --imagenet-r, --imagenet-sketch and "
            "--attack, each with its folder."
        )
    path = output_file(out, ".json") if out else None
    target = checked_device(device)
    subject = load_subject(model, checkpoint, cfg_options)
    if subject.classifier is None:
        raise ConfigError(f"robustness scores classifiers, and {subject.name} is none.")
    classes = sets.output_wnids(subject.classes, subject.outputs)
    if workers is None:
        workers = 0 if target.type == "cpu" else 8
    judge = _Judge(
        subject.classifier.to(target), classes, target, batch_size, max(workers, 0), seed
    )
    report = RobustnessReport(subject.name, _digest(subject.classifier), subject.run)
    if path and path.exists():
        _take_earlier_scores(report, path)

    # Every set is looked at before any is scored, so that a wrong folder shows at once.
    tests = [judge.shift(key, Path(root).expanduser()) for key, root in shifts.items() if root]
    tests += [judge.corruptions(Path(imagenet_c).expanduser())] if imagenet_c else []
    tests += [judge.under_attack(Path(attack).expanduser())] if attack else []
    for test in tests:
        try:
            test(report)
        finally:  # A late fault in ImageNet-C must not cost the hours before it.
            if path:
                write_json(path, asdict(report))
    return report


def _digest(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _take_earlier_scores(report: RobustnessReport, path: Path) -> None:
    try:
        earlier = RobustnessReport(**json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        earlier = None
    if earlier is None or earlier.weights != report.weights:
        raise ConfigError(f"{path} holds something other than this model's scores. Give --out.")
    report.scores, report.corruptions = earlier.scores, earlier.corruptions


@dataclass
class _Judge:
    """Each public method lists a set, and returns the function that scores it into a report."""

    model: attacks.Classifier
    classes: Sequence[str]
    device: torch.device
    batch_size: int
    workers: int
    seed: int

    def _is_whole(self, pictures: sets.Pictures, published: int) -> bool:
        return len(pictures) == published and len(self.classes) == 1000

    def shift(self, key: str, root: Path) -> Callable[[RobustnessReport], None]:
        title, published, is_masked = _SHIFTS[key]
        members = set(sets.wnids(key) if is_masked else self.classes)
        kept = [label for label, wnid in enumerate(self.classes) if wnid in members]
        try:
            pictures = sets.Pictures(root, [self.classes[label] for label in kept])
        except DataError as error:
            raise DataError(f"As {title}, for this model: {error}") from error

        def test(report: RobustnessReport) -> None:
            top1 = self._accuracies(pictures, lambda x: self.model(x)[:, kept], title)["clean"]
            report.add(
                key, title, "top-1", top1, len(pictures), self._is_whole(pictures, published)
            )

        return test

    def under_attack(self, root: Path) -> Callable[[RobustnessReport], None]:
        pictures = sets.Pictures(root, self.classes)

        def test(report: RobustnessReport) -> None:
            scores = self._accuracies(pictures, self.model, "Attacking", attack=True)
            is_whole = self._is_whole(pictures, sets.VALIDATION_PICTURES)
            for key, title in (("clean", "No attack"), ("fgsm", "FGSM"), ("pgd", "PGD")):
                report.add(key, title, "top-1", scores[key], len(pictures), is_whole)

        return test

    def corruptions(self, root: Path) -> Callable[[RobustnessReport], None]:
        folders = sets.corruption_folders(root)

        def test(report: RobustnessReport) -> None:
            size, whole_parts, report.corruptions = 0, 0, {}
            report.scores.pop("imagenet_c", None)
            for name, severities in folders.items():
                for severity, folder in severities.items():
                    # Listed one at a time: the whole set has 3.75 million files.
                    pictures = sets.Pictures(folder, self.classes, resize=False)
                    top1 = self._accuracies(pictures, self.model, f"{name} {severity}")["clean"]
                    report.corruptions.setdefault(name, {})[severity] = 100 - top1
                    size += len(pictures)
                    whole_parts += self._is_whole(pictures, sets.VALIDATION_PICTURES)
            is_whole = whole_parts == len(sets.ALEXNET_ERRORS) * len(sets.SEVERITIES)
            ratios = [
                fmean(errors.values()) / sets.ALEXNET_ERRORS[name]
                for name, errors in report.corruptions.items()
            ]
            metric = "mCE" if is_whole else "partial CE"
            report.add("imagenet_c", "ImageNet-C", metric, fmean(ratios), size, is_whole)

        return test

    @torch.no_grad()
    def _accuracies(
        self, pictures: sets.Pictures, model: attacks.Classifier, doing: str, attack: bool = False
    ) -> dict[str, float]:
        loader: Any = DataLoader(pictures, self.batch_size, num_workers=self.workers)
        generator = torch.Generator().manual_seed(self.seed)
        correct: Counter[str] = Counter()
        for batch, labels in with_progress(loader, doing):
            clean, labels = batch.to(self.device) / 255, labels.to(self.device)
            versions: dict[str, Tensor] = {"clean": clean}
            if attack:
                versions["fgsm"] = attacks.fgsm(model, clean, labels)
                versions["pgd"] = attacks.pgd(model, clean, labels, generator)
            for key, version in versions.items():
                correct[key] += int((model(version).argmax(1) == labels).sum())
        return {key: 100 * count / len(pictures) for key, count in correct.items()}
