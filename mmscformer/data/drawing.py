"""Draws labels and predictions over pictures."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from ..files import refuse_foreign
from .colours import Colour as Colour
from .colours import class_colour
from .fonts import legible, load_font

SIGNATURE = {"Software": "mmscformer"}  # In the pictures that we save, to know them again.
_MIN_SIDE = 512  # Smaller pictures are enlarged, so that text fits beside their objects.
_MAX_TAGS = 30  # Past this, names would hide the objects, and the legend alone gives them.
_STRIP_ROWS = 256
_PAPER, _INK = (255, 255, 255), (0, 0, 0)


class Box(NamedTuple):
    corners: Sequence[float]  # x1, y1, x2, y2
    label: int
    remark: str = ""
    is_outlined: bool = True


def draw_overlay(
    picture: np.ndarray,
    classes: Sequence[str],
    regions: np.ndarray | None = None,
    region_labels: Sequence[int] = (),
    boxes: Sequence[Box] = (),
    listed: Iterable[int] = (),
) -> Image.Image:
    """Return the picture with regions tinted and outlined, boxes named, and a legend below.

    Args:
        picture: (H, W, 3) 8-bit BGR.
        classes: The names of the labels.
        regions: (H, W) numbers from 1; 0 is left as it is.
        region_labels: The class of region 1, 2 and so on.
        boxes: Objects to name.
        listed: Further labels for the legend.
    """
    zoom = max(1, math.ceil(_MIN_SIDE / max(picture.shape[:2])))
    size = (picture.shape[1] * zoom, picture.shape[0] * zoom)
    canvas = cv2.cvtColor(cv2.resize(picture, size), cv2.COLOR_BGR2RGB)
    line = max(2, round(max(size) / 900))
    shown = {*listed, *(box.label for box in boxes)}
    if regions is not None:
        regions = regions.repeat(zoom, 0).repeat(zoom, 1) if zoom > 1 else regions
        shown |= {
            region_labels[number - 1] for number in _tint(canvas, regions, region_labels, line)
        }
    image = Image.fromarray(canvas)
    pen, text_size = ImageDraw.Draw(image), max(13, max(size) // 70)
    # Pillow walks an outline pixel by pixel, however far it leaves the picture.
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
    return _with_legend(image, classes, sorted(shown), text_size)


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
    """Lay captioned pictures out in rows, each shrunk to fit a square of ``side`` pixels."""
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


def refuse_foreign_pictures(paths: Iterable[Path]) -> None:
    def is_signed(path: Path) -> bool:
        with Image.open(path) as image:
            signature = image.info.get("Software") or image.info["comment"].decode()
        return signature == SIGNATURE["Software"]

    for path in paths:
        refuse_foreign(path, is_signed)


def save_drawing(image: Image.Image, path: Path) -> None:
    """As PNG or JPEG, by its suffix."""
    (text := PngInfo()).add_text("Software", SIGNATURE["Software"])
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, pnginfo=text, comment=SIGNATURE["Software"], quality=92, subsampling=0)
