"""Plans a segmentor for a user's masks or polygons: ``init semantic``."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...data.classes import parse_class_names
from ...data.source import MASKS, DatasetSource
from ...data.validation import raise_errors
from ...engine.config import Variable
from ...errors import ConfigError
from ...fileio import PathLike
from ...seg import reader
from ...seg.class_files import find_class_file
from ...seg.label_maps import IGNORE, Encoding, read_labels
from ...seg.polygons import dataset_type, find_semantic_splits, read_polygons, with_background
from ...text import format_list
from . import mask_encoding
from .data_rules import factor_that_keeps_detail, lost_classes, thin_region_fractions, typical_size
from .datasets import ReadSplit, plan_datasets, reading_options, training_sources
from .plan import Plan, Setup, absolute
from .validation_split import Sample

# How many masks are searched for thin regions, per class and in total.
_MASKS_PER_CLASS, _MAX_MASKS = 3, 24


class _Labels(NamedTuple):
    splits: list[reader.MaskSet]  # The training split, and any validation split.
    classes: list[str]
    options: dict[str, Any]  # How the datasets should read them.
    choices: list[str]


@dataclass(frozen=True, kw_only=True)
class SegmentationData:
    """Folders of images and masks, for ``init_config``.

    Attributes:
        data: A folder of images with their masks, or an export with polygons.
        label_format: Read the polygons of this format, such as 'coco', even if there are masks.
        train_images: The training images' folder, instead of ``data``.
        train_masks: Their masks' folder.
        val_images: The validation images. By default, a fraction of the training set is held out.
        val_masks: Their masks.
        classes: The names in label order, the background included. By default they come from the
            dataset's own list, or are numbered.

    docs/data.md explains the remaining options, which say how to read the files.
    """

    data: PathLike | None = None
    label_format: str | None = None
    train_images: PathLike | None = None
    train_masks: PathLike | None = None
    val_images: PathLike | None = None
    val_masks: PathLike | None = None
    classes: Sequence[str] | None = None
    values: Sequence[int] | None = None
    colours: Sequence[Sequence[int]] | None = None
    reduce_zero_label: bool = False
    ignored: Sequence[Any] | None = None
    threshold: int | None = None
    ignore_exif: bool = False
    skip_bad: bool = False

    def plan(self, setup: Setup) -> Plan:
        found = self._find_splits()
        sources = training_sources(found, self.data)
        read = self._read_masks if sources[0].label_format == MASKS else self._read_polygons
        mask_sets, classes, encoding_options, choices = read(sources, setup)
        reader.require_two_classes(mask_sets[0])
        raise_errors(*(masks.issues for masks in mask_sets))
        splits = [
            ReadSplit(source, _samples(masks), masks.issues)
            for source, masks in zip(sources, mask_sets, strict=True)
        ]
        datasets = plan_datasets(splits, found, classes, setup)
        names = {sample.name for sample in datasets.train}
        pairs = [pair for pair in mask_sets[0].pairs if pair.name in names]
        train = mask_sets[0]._replace(pairs=pairs)

        neck_width, head_width, batch_size, lr = _capacity(setup)
        scale, is_tiled, detail_notes = _scale(train, classes, setup)
        crop = int(np.clip(scale[1] // 32 * 32, 64, 256 if setup.on_cpu else 512))
        # Sliding-window inference matches the training crops, and bounds the memory.
        tiles = dict(mode="slide", crop_size=Variable("crop"), stride=(crop * 7 // 8,) * 2)
        pipelines = _pipelines(setup.is_fine_tuning, datasets.flip, is_tiled)
        return Plan(
            title="Semantic FPN",
            base=("mmseg", "fpn_r50", "seg"),
            data_root=datasets.data_root,
            classes=classes,
            sizes=dict(scale=scale, crop=(crop, crop)),
            model=dict(
                pretrained=None,
                data_preprocessor=dict(size=Variable("crop")),
                backbone=dict(_delete_=True, type="SCFormer", arch=setup.arch),
                neck=dict(in_channels=setup.widths, out_channels=neck_width),
                decode_head=dict(
                    num_classes=Variable("len(classes)"),
                    in_channels=[neck_width] * 4,
                    channels=head_width,
                    loss_decode=dict(_delete_=True, type="CrossEntropyWithDice"),
                ),
                **(dict(test_cfg=tiles) if is_tiled else {}),
            ),
            class_layers={"decode_head.conv_seg": 1},
            datasets=datasets.configs(dataset_type(sources[0]), pipelines, **encoding_options),
            num_images=(len(datasets.train), len(datasets.val)),
            data_comment="In the masks, 255 means 'ignore' unless `values` lists it.",
            evaluator=dict(type="IoUMetric", iou_metrics=["mIoU"]),
            metric="mIoU",
            batch_size=batch_size,
            lr=lr,
            # A higher value suits street scenes, but causes forgetting on 100 mixed photos.
            backbone_lr_mult=0.2,
            # On a CPU, orthogonalising every matrix would take nearly half of each step.
            muon_period=4 if setup.on_cpu else 1,
            choices=[
                *choices,
                f"images fitted into {scale[0]}x{scale[1]}, and cropped to {crop}x{crop} in "
                "training",
                datasets.flip_choice,
            ],
            notes=[*datasets.notes, *detail_notes],
        )

    def _find_splits(self) -> dict[str, DatasetSource]:
        options = reading_options(self)
        named = [self.train_images, self.train_masks, self.val_images, self.val_masks]
        if self.data is not None and not any(named):
            return find_semantic_splits(Path(absolute(self.data)), self.label_format, **options)
        if self.data is not None or self.label_format or not all(named[:2]):
            raise ConfigError("Give either --data, or --train-images and --train-masks.")
        if (self.val_images is None) != (self.val_masks is None):
            raise ConfigError("Give both --val-images and --val-masks, or neither.")
        sources = {}
        for split, (images, masks) in (("train", named[:2]), ("val", named[2:])):
            if images and masks:
                folders = absolute(masks), absolute(images)
                sources[split] = DatasetSource(*folders, label_format=MASKS, **options)
        return sources

    @property
    def _states_encoding(self) -> bool:
        return bool(self.values or self.colours or self.reduce_zero_label or self.threshold)

    def _read_polygons(self, sources: list[DatasetSource], setup: Setup) -> _Labels:
        if self._states_encoding or self.ignored:
            raise ConfigError(f"{self.data} has polygons. Leave out the options for mask files.")

        def read(
            source: DatasetSource, names: list[str] | None
        ) -> tuple[reader.MaskSet, list[str]]:
            with source.cached_checks():
                return read_polygons(replace(source, classes=names), decode=True)

        given = with_background(parse_class_names(self.classes)) if self.classes else None
        train, classes = read(sources[0], given)
        order = given or [classes[0], *setup.class_order(classes[1:])]
        if order != classes:
            train, classes = read(sources[0], order)
        splits = [train, *(read(source, classes)[0] for source in sources[1:])]
        return _Labels(splits, classes, {}, ["the label maps are drawn from the polygons"])

    def _read_masks(self, sources: list[DatasetSource], setup: Setup) -> _Labels:
        scans = []
        for source in sources:
            with source.cached_checks():
                scans.append(reader.pair_folders(source, decode=True))
        names, encoding, choices = self._declared_classes(scans)
        if names and encoding and encoding.colours and not self.classes:
            order = setup.class_order(names)
            names, encoding = order, mask_encoding.reordered(encoding, names, order)
        for scan in scans:
            reader.count_values(scan, encoding)
        encoding = encoding or mask_encoding.encoding_of_values(
            scans, self.reduce_zero_label, list(self.ignored or ())
        )
        encoding = reader.resolve_encoding(encoding, *scans)
        reader.check_ignored(encoding, *scans)
        names = names or mask_encoding.numbered_classes(encoding)
        if encoding.is_by_value and not self.classes:
            order = setup.class_order(names)
            names, encoding = order, mask_encoding.reordered(encoding, names, order)
        splits = list(map(reader.apply_encoding, scans, repeat(encoding), sources))

        if encoding.is_by_value:
            meanings = (
                f"{v} is {name!r}" for v, name in zip(encoding.class_values, names, strict=True)
            )
            choices.append(f"in the masks, {format_list(meanings, 5)}")
        # If 255 occurs, write out even the default values, so that both splits read it alike.
        has_255 = any(IGNORE in scan.stored_values for scan in scans)
        if has_255 and encoding.is_by_value and not encoding.reduce_zero_label:
            encoding = replace(encoding, values=encoding.class_values)
        options = {k: v for k, v in asdict(encoding).items() if v and k != "num_classes"}
        return _Labels(splits, names, options, choices)

    def _declared_classes(
        self, scans: list[reader.Scan]
    ) -> tuple[list[str] | None, Encoding | None, list[str]]:
        """Return the names and the encoding, as far as they are known before counting any values.

        The options come first, then the dataset's list of classes, then the masks' appearance.
        """
        masks = [file for scan in scans for file in scan.mask_files]
        names = parse_class_names(self.classes) if self.classes is not None else None
        ignored = list(self.ignored or ())
        appearance = mask_encoding.Appearance(threshold=self.threshold)
        if not self._states_encoding:
            appearance = mask_encoding.appearance_of(masks)
        encoding, choices = None, []
        class_file = None
        if not (names or self._states_encoding):
            class_file = find_class_file(self._folders_above(masks))
        if class_file:
            file, listed = class_file
            listed = [entry.voided_by(ignored) for entry in listed]
            if appearance.threshold:  # The darker class comes first.
                listed.sort(key=lambda entry: entry.value)
            encoding = mask_encoding.encoding_of_list(listed, appearance, masks, ignored)
            names = [entry.name for entry in listed if not entry.is_void]
            choices.append(f"the classes are those of {file}")
        is_binary = not ignored and (names is None or len(names) == 2)
        if appearance.threshold and (self.threshold or is_binary):
            encoding = Encoding(
                len(names) if names else 2,
                self.values,
                self.colours,
                self.reduce_zero_label,
                ignored,
                appearance.threshold,
                appearance.alpha,
            )
            channel = "alpha" if appearance.alpha else "value"
            choices.append(
                f"the second class is where a mask's {channel} is {encoding.threshold} or more"
            )
        elif appearance.has_colours and not (names or ignored):
            encoding = mask_encoding.encoding_of_colours(masks)
            names = mask_encoding.numbered_classes(encoding, by_colour=True)
        num_classes = len(names or self.values or self.colours or ())
        if num_classes and not encoding:
            colours = self.colours and [list(colour) for colour in self.colours]
            values = self.values and list(self.values)
            encoding = Encoding(num_classes, values, colours, self.reduce_zero_label, ignored)
        return names, encoding, choices

    def _folders_above(self, masks: list[Path]) -> list[Path]:
        """Return the masks' folders and their parents, up to the dataset's own."""
        top = (
            Path(absolute(self.data))
            if self.data
            else Path(absolute(self.train_masks or "")).parent
        )
        folders = {mask.parent for mask in masks}
        folders |= {parent for folder in folders for parent in folder.parents}
        return sorted(folder for folder in folders if folder.is_relative_to(top))


def _samples(masks: reader.MaskSet) -> list[Sample]:
    return [
        Sample(p.name, str(p.image), np.flatnonzero(masks.pixels[p.name]).tolist(), p.levels)
        for p in masks.pairs
    ]


def _scale(
    train: reader.MaskSet, classes: list[str], setup: Setup
) -> tuple[tuple[int, int], bool, list[str]]:
    """Return the scale, whether it was raised to keep thin regions, and notes on those regions."""
    long, short = typical_size([pair.size for pair in train.pairs])
    if setup.size:
        initial_factor = setup.size / long
    else:
        initial_factor = min(max(1, 128 / long), setup.max_side / long)

    @cache
    def load_maps() -> list[tuple[np.ndarray, float]]:
        chosen: list[tuple[np.ndarray, float]] = []
        seen = np.zeros(len(classes), int)
        for pair in train.pairs:
            is_present = train.pixels[pair.name] > 0
            if len(chosen) < _MAX_MASKS and (is_present & (seen < _MASKS_PER_CLASS)).any():
                chosen.append((read_labels(pair.mask, train.encoding), long / max(pair.size)))
                seen += is_present
        return chosen

    lost = thin_region_fractions(load_maps, len(classes))
    factor = initial_factor if setup.size else factor_that_keeps_detail(lost, initial_factor, long)
    notes = []
    if factor > initial_factor:
        notes.append(
            f"Scaled to {long * initial_factor:.0f} pixels, thin regions of "
            f"{lost_classes(lost(initial_factor), classes)} would vanish. So images keep "
            f"{long * factor:.0f} pixels, and are processed in crops. That is slower; --size "
            "overrides it."
        )
    names = lost_classes(lost(factor), classes) if factor < 1 else ""
    if names:
        notes.append(
            f"At this scale much of {names} is about one pixel thick, and may vanish. Raise "
            "--size, or cut the images into tiles."
        )
    return (round(long * factor), max(1, round(short * factor))), factor > initial_factor, notes


def _capacity(setup: Setup) -> tuple[int, int, int, float]:
    """Return the neck's width, the head's width, the batch size and the learning rate."""
    wide_neck, wide_lr = 256, 5e-4
    if not setup.on_cpu:
        neck, head, batch_size, lr = wide_neck, 128, 8, wide_lr
    elif setup.is_fine_tuning:  # More steps with smaller batches learn more in the same time.
        neck, head, batch_size, lr = 64, 64, 2, 3e-3
    else:
        neck, head, batch_size, lr = 64, 64, 4, 2e-3
    source_neck = setup.source_width("neck.fpn_convs.0.conv")
    source_head = setup.source_width("decode_head.scale_heads.0.0.conv")
    if source_neck and source_head:  # The source's weights would not fit other widths.
        neck, head = source_neck, source_head
    return neck, head, batch_size, wide_lr if neck >= wide_neck else lr


def _pipelines(jitter_colour: bool, flip: bool, is_tiled: bool) -> list[list[dict[str, Any]]]:
    load_image = dict(type="LoadImageFromFile")
    load_labels = dict(type="LoadAnnotations")
    pack = dict(type="PackSegInputs")
    scale = Variable("scale")
    augmentation: list[dict[str, Any]] = [
        dict(
            type="RandomResize",
            scale=scale,
            ratio_range=(0.75, 1.5),
            keep_ratio=True,
            resize_type="CentredResize",
        ),
        dict(
            type="RandomCrop",
            crop_size=Variable("crop"),
            cat_max_ratio=0.999 if is_tiled else 0.99,
        ),
    ]
    if flip:
        augmentation.append(dict(type="RandomFlip", prob=0.5))
    if jitter_colour:
        ranges = dict(contrast_range=(0.75, 1.25), saturation_range=(0.75, 1.25), hue_delta=3)
        augmentation.append(dict(type="PhotoMetricDistortion", **ranges))
    resize = dict(type="Resize", scale=scale, keep_ratio=True)
    return [[load_image, load_labels, *augmentation, pack], [load_image, resize, load_labels, pack]]
