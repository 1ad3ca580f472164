"""When two class names are the same."""

import re
import unicodedata

_STRAY_ENDS = re.compile(r"^[\s,\ufeff\u200b]+|(?<![\s,\ufeff\u200b])[\s,\ufeff\u200b]+$")


def normal_name(name: object) -> str:
    """Without stray spaces, line ends or commas around it, and with its accents in one form."""
    text = unicodedata.normalize("NFC", str(name))
    return _STRAY_ENDS.sub("", text) or text.strip()  # An OCR set may have the class ",".
