"""Whether mirroring a picture would make its labels wrong, as far as the class names tell."""

import re
from collections.abc import Sequence

from ..errors import some_of

_SIDE = re.compile(
    "left|right|lefty|righty|(left|right)(hand|arm|leg|foot|eye|ear|lung|kidney|turn|lane|side).*"
    "|(turn|keep|go)(left|right)|(north|south)?(east|west)(bound)?|(counter|anti)?clockwise|ccw"
    "|starboard|lhs|rhs|mirrored|links|linke[rs]?|rechts|rechte[rs]?|gauche|droite?"
    "|izquierd[ao]|derech[ao]|sinistr[ao]|destr[ao]|esquerd[ao]|direit[ao]|(лев|прав)(ый|ая|ое|о)"  # noqa: RUF001
    "|.*(左|右|왼|오른|←|→).*"
)
_PAIRS = (("l", "r"), ("lt", "rt"), ("lh", "rh"), ("lv", "rv"), ("fl", "fr"))


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return set(re.split(r"[\s\d_\-./,:()]+", spaced.casefold()))


def _why_not(classes: Sequence[str]) -> str | None:
    words = {name: _words(name) for name in classes}
    every = set().union(*words.values())
    sides = {word for pair in _PAIRS if every.issuperset(pair) for word in pair}
    sides |= set(filter(_SIDE.fullmatch, every))
    characters = [name for name in classes if re.fullmatch(r"\w|\d+", name)]
    if len(characters) >= max(5, len(classes) / 2):
        return "the classes look like letters or numbers"
    if sided := [name for name in classes if words[name] & sides]:
        return f"the names suggest sides ({some_of(map(repr, sided))})"
    return None


def choose_flip(classes: Sequence[str], wanted: bool | None) -> tuple[bool, str]:
    """Whether to flip, and that in words."""
    if wanted is not None:
        return wanted, f"pictures are {'' if wanted else 'not '}mirrored in training, as asked"
    if reason := _why_not(classes):
        return False, f"pictures are not mirrored in training, as {reason}; --flip overrides"
    return True, "pictures are mirrored in training; give --no-flip if left and right matter"
