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

SIGNATURE = {"Software": "mmscformer"}  # In the images that we save, to know them again.
_MIN_SIDE = 512  # Smaller images are enlarged, so that text fits beside their objects.
_MAX_TAGS = 30  # Past this, names would hide the objects, and the legend alone gives them.
_STRIP_ROWS = 256
_PAPER, _INK = (255, 255, 255), (0, 0, 0)
Colour = tuple[int, int, int]
# Those that have names of their own come first. All are light enough for black text.
_NAMEABLE = [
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
_COUNT = 256
_DEFAULT_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
_MAX_LETTERS = 40


class Box(NamedTuple):
    corners: Sequence[float]  # x1, y1, x2, y2
    label: int
    remark: str = ""
    is_outlined: bool = True


def draw_overlay(
    image: np.ndarray,
    classes: Sequence[str],
    regions: np.ndarray | None = None,
    region_labels: Sequence[int] = (),
    boxes: Sequence[Box] = (),
    listed: Iterable[int] = (),
) -> Image.Image:
    """Return the image with regions tinted and outlined, boxes named, and a legend below.

    Args:
        image: (H, W, 3) 8-bit BGR.
        classes: The names of the labels.
        regions: (H, W) numbers from 1; 0 is left as it is.
        region_labels: The class of region 1, 2 and so on.
        boxes: Objects to name.
        listed: Further labels for the legend.
    """
    zoom = max(1, math.ceil(_MIN_SIDE / max(image.shape[:2])))
    size = (image.shape[1] * zoom, image.shape[0] * zoom)
    canvas = cv2.cvtColor(cv2.resize(image, size), cv2.COLOR_BGR2RGB)
    line = max(2, round(max(size) / 900))
    shown = {*listed, *(box.label for box in boxes)}
    if regions is not None:
        regions = regions.repeat(zoom, 0).repeat(zoom, 1) if zoom > 1 else regions
        shown |= {
            region_labels[number - 1] for number in _tint(canvas, regions, region_labels, line)
        }
    drawing = Image.fromarray(canvas)
    pen, text_size = ImageDraw.Draw(drawing), max(13, max(size) // 70)
    # Pillow walks an outline pixel by pixel, however far it leaves the image.
    reach = -2 * line, max(size) + 2 * line
    for box in boxes:
        if box.is_outlined:
            x1, y1, x2, y2 = np.clip(np.multiply(box.corners, float(zoom)), *reach).tolist()
            pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), None, class_colour(box.label), line)
    for box in reversed(boxes if len(boxes) <= _MAX_TAGS else []):  # The first ends on top.
        text, font_file = legible(classes[box.label], f"class {box.label}")
        # With one class, the legend has said its name.
        text = f"{text if len(classes) > 1 else ''} {box.remark}".strip()
        if not text:
            continue
        font = load_font(text_size, font_file)
        width, height = pen.textlength(text, font) + 4, text_size * 1.25
        x = max(0, min(box.corners[0] * zoom, size[0] - width))
        y = max(0, min(box.corners[1] * zoom, size[1]) - height)
        pen.rectangle((x, y, x + width, y + height), class_colour(box.label))
        pen.text((x + 2, y + height / 2), text, _INK, font, "lm")
    return _with_legend(drawing, classes, sorted(shown), text_size)


def _tint(canvas: np.ndarray, regions: np.ndarray, labels: Sequence[int], line: int) -> set[int]:
    """Colour ``canvas`` in place, in strips to bound the memory. Returns the regions seen."""
    colours = np.array([_INK, *map(class_colour, labels)], np.uint8)
    kernel = np.ones((2 * line + 1, 2 * line + 1), np.uint8)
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
    row_height, gap = round(text_size * 1.6), text_size // 2
    entries, x, row = [], float(gap), 0
    for label in labels:
        text, font_file = legible(classes[label], f"class {label}")
        font = load_font(text_size, font_file)
        width = text_size + gap + font.getlength(text)
        if x > gap and x + width > image.width:
            x, row = gap, row + 1
        entries.append((x, image.height + (row + 0.5) * row_height, label, text, font))
        x += width + 3 * gap
    page = Image.new("RGB", (image.width, image.height + (row + 1) * row_height), _PAPER)
    page.paste(image)
    pen = ImageDraw.Draw(page)
    for x, y, label, text, font in entries:
        pen.rectangle((x, y - text_size / 2, x + text_size, y + text_size / 2), class_colour(label))
        pen.text((x + text_size + gap, y), text, _INK, font, "lm")
    return page


def draw_sheet(tiles: Iterable[tuple[str, Image.Image]], columns: int, side: int) -> Image.Image:
    """Lay captioned images out in rows, each shrunk to fit a square of ``side`` pixels."""
    caption_height, gap, small = 22, 8, []
    for caption, image in tiles:
        image.thumbnail((side, side))
        small.append((caption, image))
    rows = [small[i : i + columns] for i in range(0, len(small), columns)]
    heights = [max(image.height for _, image in row) + caption_height + gap for row in rows]
    step = max(image.width for _, image in small) + gap
    sheet = Image.new("RGB", (len(rows[0]) * step + gap, sum(heights)), _PAPER)
    pen = ImageDraw.Draw(sheet)
    for number, row in enumerate(rows):
        top = sum(heights[:number])
        for column, (caption, image) in enumerate(row):
            text, font_file = legible(caption, caption.encode("ascii", "replace").decode())
            left = gap + column * step
            pen.text((left, top + caption_height / 2), text, _INK, load_font(14, font_file), "lm")
            sheet.paste(image, (left, top + caption_height))
    return sheet


def check_overwrite_images(paths: Iterable[Path]) -> None:
    def is_signed(path: Path) -> bool:
        with Image.open(path) as image:
            signature = image.info.get("Software") or image.info["comment"].decode()
        return signature == SIGNATURE["Software"]

    for path in paths:
        check_overwrite(path, is_signed)


def save_drawing(image: Image.Image, path: Path) -> None:
    """As PNG or JPEG, by its suffix."""
    (text := PngInfo()).add_text("Software", SIGNATURE["Software"])
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, pnginfo=text, comment=SIGNATURE["Software"], quality=92, subsampling=0)


@functools.cache
def _palette() -> list[Colour]:
    """Each further colour is the one that looks least like all before it, by CIELAB."""
    levels = np.linspace(0, 255, 12).round().astype(int).tolist()
    colours: list[Colour] = [*_NAMEABLE, *itertools.product(levels, levels, levels)]
    lab = cv2.cvtColor(np.array([colours], np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    nearest = np.where(lab[:, 0] < 42, 0, np.inf)
    chosen = []
    for number in range(_COUNT):
        index = number if number < len(_NAMEABLE) else int(nearest.argmax())
        chosen.append(colours[index])
        nearest = np.minimum(nearest, np.linalg.norm(lab - lab[index], axis=1))
    return chosen


def class_colour(label: int) -> Colour:
    return _palette()[label % _COUNT]


def _covers(font: str, text: str) -> bool:
    try:
        face = ft2font.FT2Font(font)
        return face.scalable and all(face.get_char_index(ord(letter)) for letter in text)
    except (OSError, RuntimeError):
        return False


@functools.cache
def _system_fonts() -> list[str]:
    # Last Resort has a placeholder for every character.
    return sorted(font for font in font_manager.findSystemFonts() if "LastResort" not in font)


@functools.cache
def legible(name: str, fallback: str) -> tuple[str, str]:
    """Return ``name`` on one line and a font file with all its glyphs, or else ``fallback``."""
    text = "".join(
        " " if unicodedata.category(c) in ("Cc", "Zl", "Zp") else c for c in name
    ).strip()
    if len(text) > _MAX_LETTERS:
        text = text[: _MAX_LETTERS - 3] + "..."
    if text and _covers(_DEFAULT_FONT, text):
        return text, _DEFAULT_FONT
    font = next((font for font in _system_fonts() if text and _covers(font, text)), None)
    return (text, font) if font else (fallback, _DEFAULT_FONT)


@functools.cache
def load_font(size: int, file: str = _DEFAULT_FONT) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)
