"""Finds a font that can show a class name."""

import functools
import unicodedata
from pathlib import Path

import matplotlib
from matplotlib import font_manager, ft2font
from PIL import ImageFont

_DEFAULT_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
_MAX_LETTERS = 40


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
