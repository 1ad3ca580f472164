"""Draws queries beside what they retrieved."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..data.drawing import draw_sheet, save_drawing
from ..data.pictures import read_picture
from .layouts import Shot
from .ranking import Ranking

_QUERIES, _TOP = 8, 10
_SIZE, _BORDER = (104, 200), 5
_QUERY, _CORRECT, _WRONG = "#222222", "#1a9850", "#d73027"


def draw_rankings(
    path: Path,
    shots: Sequence[Shot],
    queries: Sequence[int],
    gallery: Sequence[int],
    ranking: Ranking,
) -> None:
    """One row for each of some evenly spread queries that have a correct picture to find."""
    scored = ranking.is_correct.any(1).nonzero()[:, 0].tolist()
    tiles = []
    for place in np.linspace(0, len(scored) - 1, min(_QUERIES, len(scored)), dtype=int):
        row = scored[place]
        query = shots[queries[row]]
        line = [(f"Query {query.identity:04d}", _tile(query, _QUERY))]
        for number, index in enumerate(ranking.order[row][ranking.is_kept[row]][:_TOP].tolist(), 1):
            shot = shots[gallery[index]]
            word, colour = ("right", _CORRECT) if shot.identity == query.identity else ("", _WRONG)
            line.append((f"{number}: {shot.identity:04d} {word}", _tile(shot, colour)))
        tiles += line + [("", Image.new("RGB", _SIZE, "white"))] * (_TOP + 1 - len(line))
    save_drawing(draw_sheet(tiles, _TOP + 1, max(_SIZE) + 2 * _BORDER), path)


def _tile(shot: Shot, colour: str) -> Image.Image:
    picture = Image.fromarray(read_picture(shot.path)[..., ::-1]).resize(_SIZE)
    return ImageOps.expand(picture, _BORDER, colour)
