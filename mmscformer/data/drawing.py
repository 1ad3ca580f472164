"""Draws labels and predictions over images."""

import functools
import itertools
import math
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import matplotlib
import numpy as np
from matplotlib import font_manager, ft2font
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from ..fileio import check_overwrite

SIGNATURE = {"Software": "mmscformer"}  # Marks our drawings, which may be overwritten.
_MIN_SIDE = 512  # Smaller images are enlarged, so that text fits beside their objects.
_MAX_NAMED_BOXES = 30  # With more boxes, names would hide the objects. Only the legend has them.
_MAX_JPEG_SIDE = 65_500
_STRIP_ROWS = 256
_WHITE, _BLACK = (255, 255, 255), (0, 0, 0)
Colour = tuple[int, int, int]
# The palette starts with colours that are easy to name. All are light enough for black text.
_BASE_COLOURS = [
    (60, 220, 60),
    (255, 60, 50),
    (60, 120, 255),
    (255, 235, 0),
    (255, 50, 235),
    (0, 235, 240),
    (255, 150, 0),
    (255, 175, 200),
    (155, 70, 255),
    (150, 100, 60),
    (0, 135, 125),
    (245, 245, 225),
]
_PALETTE_SIZE = 256
_DEFAULT_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
_MAX_NAME_LENGTH = 40


class Box(NamedTuple):
    corners: Sequence[float]  # x1, y1, x2, y2
    label: int
    remark: str = ""  # Drawn after the class name, such as a score.
    is_outlined: bool = True


def draw_overlay(
    image: np.ndarray,
    classes: Sequence[str],
    regions: np.ndarray | None = None,
    region_labels: Sequence[int] = (),
    boxes: Sequence[Box] = (),
    extra_labels: Iterable[int] = (),
) -> Image.Image:
    """Return the image with regions tinted and outlined, boxes named, and a legend below.

    Args:
        image: (H, W, 3) 8-bit BGR.
        classes: The names of the labels.
        regions: (H, W) region numbers, from 1. Pixels of 0 are not tinted.
        region_labels: The class of region 1, 2 and so on.
        boxes: Objects to name.
        extra_labels: More labels to list in the legend.
    """
    scale = max(1, math.ceil(_MIN_SIDE / max(image.shape[:2])))
    size = (image.shape[1] * scale, image.shape[0] * scale)
    canvas = cv2.cvtColor(cv2.resize(image, size), cv2.COLOR_BGR2RGB)
    extent = min(max(size), 4 * min(size))  # A thin strip gets thin lines and small text.
    line_width = max(2, round(extent / 900))
    shown = {*extra_labels, *(box.label for box in boxes)}
    if regions is not None:
        regions = regions.repeat(scale, 0).repeat(scale, 1) if scale > 1 else regions
        visible = _tint(canvas, regions, region_labels, line_width)
        shown |= {region_labels[number - 1] for number in visible}
    drawing = Image.fromarray(canvas)
    draw = ImageDraw.Draw(drawing)
    text_size = max(13, extent // 70)
    # Clip the boxes, because Pillow visits every pixel of an outline, even outside the image.
    limits = -2 * line_width, max(size) + 2 * line_width
    for box in boxes:
        if box.is_outlined:
            x1, y1, x2, y2 = np.clip(np.multiply(box.corners, float(scale)), *limits).tolist()
            corners = x1, y1, max(x1, x2), max(y1, y2)
            draw.rectangle(corners, outline=class_colour(box.label), width=line_width)
    named_boxes = boxes if len(boxes) <= _MAX_NAMED_BOXES else []
    for box in reversed(named_boxes):  # Reversed, so that the first box's name is on top.
        text, font_file = _text_and_font(classes[box.label], f"class {box.label}")
        # A single class is named only in the legend.
        text = f"{text if len(classes) > 1 else ''} {box.remark}".strip()
        if not text:
            continue
        font = _load_font(text_size, font_file)
        width, height = draw.textlength(text, font) + 4, text_size * 1.25
        x = max(0, min(box.corners[0] * scale, size[0] - width))
        y = max(0, min(box.corners[1] * scale, size[1]) - height)
        draw.rectangle((x, y, x + width, y + height), class_colour(box.label))
        draw.text((x + 2, y + height / 2), text, _BLACK, font, "lm")
    return _with_legend(drawing, classes, sorted(shown), text_size)


def _tint(
    canvas: np.ndarray, regions: np.ndarray, labels: Sequence[int], line_width: int
) -> set[int]:
    """Tint ``canvas`` in place, in strips to save memory. Return the regions that occur."""
    colours = np.array([_BLACK, *map(class_colour, labels)], np.uint8)
    kernel = np.ones((2 * line_width + 1, 2 * line_width + 1), np.uint8)
    is_edge = (cv2.erode(regions, kernel) != regions).view(np.uint8)
    seen = np.zeros(len(colours), bool)
    for top in range(0, len(canvas), _STRIP_ROWS):
        rows = slice(top, top + _STRIP_ROWS)
        numbers = regions[rows].astype(np.intp)
        seen[numbers] = True
        paint = colours.take(numbers, axis=0)
        tinted = cv2.addWeighted(canvas[rows], 0.6, paint, 0.4, 0)
        cv2.copyTo(paint, is_edge[rows], tinted)
        cv2.copyTo(tinted, (regions[rows] > 0).view(np.uint8), canvas[rows])
    return set(np.flatnonzero(seen).tolist()) - {0}


def _with_legend(
    image: Image.Image, classes: Sequence[str], labels: Iterable[int], text_size: int
) -> Image.Image:
    row_height = round(text_size * 1.6)
    gap = text_size // 2
    entries = []
    x, row = float(gap), 0
    for label in labels:
        text, font_file = _text_and_font(classes[label], f"class {label}")
        font = _load_font(text_size, font_file)
        width = text_size + gap + font.getlength(text)
        if x > gap and x + width > image.width:
            x, row = gap, row + 1
        entries.append((x, image.height + (row + 0.5) * row_height, label, text, font))
        x += width + 3 * gap
    result = Image.new("RGB", (image.width, image.height + (row + 1) * row_height), _WHITE)
    result.paste(image)
    draw = ImageDraw.Draw(result)
    for x, y, label, text, font in entries:
        draw.rectangle(
            (x, y - text_size / 2, x + text_size, y + text_size / 2), class_colour(label)
        )
        draw.text((x + text_size + gap, y), text, _BLACK, font, "lm")
    return result


def mark_boxes(
    drawing: Image.Image, image_width: int, boxes: Iterable[Sequence[float]], word: str
) -> Image.Image:
    """Ring each [x, y, width, height] of a drawn image in black and white, and write ``word``."""
    scale = drawing.width / image_width
    draw = ImageDraw.Draw(drawing)
    line_width = max(2, round(max(drawing.size) / 500))
    font = _load_font(6 * line_width)
    boxes = list(boxes)
    for box in boxes:
        x, y, width, height = (scale * value for value in box)
        for margin, colour in ((3 * line_width, _BLACK), (2 * line_width, _WHITE)):
            corners = x - margin, y - margin, x + width + margin, y + height + margin
            draw.rounded_rectangle(corners, 2 * margin, outline=colour, width=line_width)
        if len(boxes) <= _MAX_NAMED_BOXES:
            position = max(0, x), min(y + height + 3 * line_width, drawing.height - 16 * line_width)
            draw.text(position, word, _WHITE, font, stroke_width=2, stroke_fill=_BLACK)
    return drawing


def draw_sheet(tiles: Iterable[tuple[str, Image.Image]], columns: int, side: int) -> Image.Image:
    """Lay captioned images out in rows, each shrunk to fit a square of ``side`` pixels."""
    caption_height, gap = 22, 8
    thumbnails = []
    for caption, image in tiles:
        image.thumbnail((side, side))
        thumbnails.append((caption, image))
    rows = [thumbnails[i : i + columns] for i in range(0, len(thumbnails), columns)]
    heights = [max(image.height for _, image in row) + caption_height + gap for row in rows]
    step = max(image.width for _, image in thumbnails) + gap
    sheet = Image.new("RGB", (len(rows[0]) * step + gap, sum(heights)), _WHITE)
    draw = ImageDraw.Draw(sheet)
    for number, row in enumerate(rows):
        top = sum(heights[:number])
        for column, (caption, image) in enumerate(row):
            text, font_file = _text_and_font(caption, caption.encode("ascii", "replace").decode())
            left = gap + column * step
            draw.text(
                (left, top + caption_height / 2), text, _BLACK, _load_font(14, font_file), "lm"
            )
            sheet.paste(image, (left, top + caption_height))
    return sheet


def check_overwrite_images(paths: Iterable[Path]) -> None:
    """Refuse to overwrite any file that ``save_drawing`` did not write."""

    def is_signed(path: Path) -> bool:
        with Image.open(path) as image:
            signature = image.info.get("Software") or image.info["comment"].decode()
        return signature == SIGNATURE["Software"]

    for path in paths:
        check_overwrite(path, is_signed)


def save_drawing(image: Image.Image, path: Path) -> None:
    """Save a PNG or JPEG, depending on the suffix, with our signature in its metadata."""
    if max(image.size) > _MAX_JPEG_SIDE:
        image = image.reduce(math.ceil(max(image.size) / _MAX_JPEG_SIDE))
    text = PngInfo()
    text.add_text("Software", SIGNATURE["Software"])
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, pnginfo=text, comment=SIGNATURE["Software"], quality=92, subsampling=0)


@functools.cache
def _palette() -> list[Colour]:
    """Return the base colours, extended greedily by the farthest colour in CIELAB space."""
    levels = np.linspace(0, 255, 12).round().astype(int).tolist()
    colours: list[Colour] = [*_BASE_COLOURS, *itertools.product(levels, levels, levels)]
    lab = cv2.cvtColor(np.array([colours], np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    nearest = np.where(lab[:, 0] < 42, 0, np.inf)  # Dark colours are never chosen.
    chosen = []
    for number in range(_PALETTE_SIZE):
        index = number if number < len(_BASE_COLOURS) else int(nearest.argmax())
        chosen.append(colours[index])
        nearest = np.minimum(nearest, np.linalg.norm(lab - lab[index], axis=1))
    return chosen


def class_colour(label: int) -> Colour:
    return _palette()[label % _PALETTE_SIZE]


def _has_glyphs(font: str, text: str) -> bool:
    try:
        face = ft2font.FT2Font(font)
        return face.scalable and all(face.get_char_index(ord(letter)) for letter in text)
    except (OSError, RuntimeError):
        return False


@functools.cache
def _system_fonts() -> list[str]:
    # The Last Resort font has a placeholder for every character, so it would always match.
    return sorted(font for font in font_manager.findSystemFonts() if "LastResort" not in font)


@functools.cache
def _text_and_font(name: str, fallback: str) -> tuple[str, str]:
    """Return ``name`` on one line and a font file with all its glyphs, or else ``fallback``."""
    text = "".join(
        " " if unicodedata.category(c) in ("Cc", "Zl", "Zp") else c for c in name
    ).strip()
    if len(text) > _MAX_NAME_LENGTH:
        text = text[: _MAX_NAME_LENGTH - 3] + "..."
    if text and _has_glyphs(_DEFAULT_FONT, text):
        return text, _DEFAULT_FONT
    font = next((font for font in _system_fonts() if text and _has_glyphs(font, text)), None)
    return (text, font) if font else (fallback, _DEFAULT_FONT)


@functools.cache
def _load_font(size: int, file: str = _DEFAULT_FONT) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)
