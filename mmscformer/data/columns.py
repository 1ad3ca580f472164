"""Decides which of a table's columns give the class and the split, or says that it is unclear."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from ..errors import ConfigError
from ..text import format_list, normalize_name, shell_command
from .layout import split_of
from .pairing import OTHER_SPLIT
from .tables import Table, plain_title
from .validation import BadSample, Issue, Severity

BOX_ROLES = ("xmin", "ymin", "xmax", "ymax", "xcenter", "ycenter", "width", "height")
ROLES = ("image", "class", "split", "annotator", *BOX_ROLES)
NO_COLUMN = "none"  # In place of a title, it says that no column has the role.

UNCLEAR_COLUMN = Issue(Severity.FATAL, "a table can be read in several ways")
UNKNOWN_COLUMN = Issue(Severity.FATAL, "--columns names a column that no table has")

# Names come before numbers. Only the first group is sure to mean the class.
CLASS_TITLES = ("classname", "labelname", "class", "label", "labels", "classid", "labelid")
_LIKELY_CLASS_TITLES = ("categoryname", "category", "name", "categoryid", "target", "choice")
_CLASS_WORDS = {"class", "label", "category"}
# A column with one of these words in its title describes an image or a box, and is not its class.
_OTHER_WORDS = frozenset(
    "width height w h depth area size confidence conf score iscrowd crowd difficult "  # noqa: SIM905
    "truncated occluded pose fold kfold index unnamed annotation annotator date time url".split()
)
_CREDITS = re.compile(r"credit|licen[cs]e|attribution|copyright|author|photographer")
_BOOLEANS: dict[object, bool] = {
    **dict.fromkeys([1.0, "true", "t", "yes", "y"], True),
    **dict.fromkeys([0.0, "false", "f", "no", "n", ""], False),
}
_HELD_OUT_WORDS = {"dev", "eval", "evaluation", "holdout", "heldout", "oos"}
_FILLER_WORDS = {"is", "in", "for", "use", "set", "split", "data", "image", "public", "private"}
_SPLIT_TITLES = re.compile(r".*split.*|subset|set|partition")


def check_roles(columns: Mapping[str, str]) -> None:
    """Refuse a ``columns`` option that gives a title for anything but the known roles."""
    for role, title in columns.items():
        if role not in ROLES or not isinstance(title, str):
            raise ConfigError(
                f"--columns takes ROLE=TITLE, where ROLE is one of {', '.join(ROLES)}. "
                f"It cannot take {role}={title}."
            )


def check_titles_exist(tables: Sequence[Table], columns: Mapping[str, str]) -> None:
    """Raise BadSample if the user named a column that none of the tables has."""
    for role, title in columns.items():
        if title != NO_COLUMN and all(table.chosen_column(role) is None for table in tables):
            titles = dict.fromkeys(title for table in tables for title in table.titles)
            raise BadSample(UNKNOWN_COLUMN, f"{title!r} is not among {format_list(titles, 12)}")


def unclear(table: Table, problem: str, role: str, readings: Mapping[str, str]) -> BadSample:
    """Return the error for a role that is in doubt. ``readings`` says what each title means."""
    flags = []
    for title, meaning in readings.items():
        flags.append(f"{shell_command(['--columns', f'{role}={title}'])} {meaning}".strip())
    return BadSample(UNCLEAR_COLUMN, f"in {table.file}, {problem}. Give {', or '.join(flags)}")


def title_words(title: str) -> list[str]:
    """Split a title such as isValid or is_valid into its words, in lower case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title)
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def as_boolean(cell: str) -> bool | None:
    """Return what a cell such as 1, 0.0, True or no says. A blank is False, and the rest None."""
    try:
        return _BOOLEANS.get(float(cell))
    except ValueError:
        return _BOOLEANS.get(cell.casefold())


def is_boolean(table: Table, column: int) -> bool:
    return all(as_boolean(value) is not None for value in table.values(column))


def has_other_meaning(title: str) -> bool:
    """Return whether a title such as fold or is_difficult says that it is not the class."""
    return bool(_OTHER_WORDS & set(title_words(title)))


def is_about_credits(name: str) -> bool:
    """Return whether a file's name or a column's title says that it credits the images."""
    return bool(_CREDITS.search(name.casefold()))


class SplitColumns:
    """The columns that say which split each row is in.

    That is one whose values are words such as train and val, whatever its title, or else any
    that have a title such as is_valid and values such as 0 and 1.

    Args:
        table: The table.
        taken: Its columns that are known to hold something else.
        files: All the dataset's tables. Where their names give the splits, only a column with a
            title such as split overrules them. Any other may say where an image first came from.

    Attributes:
        columns: Those that give the splits.
        splits: The split of each of the table's records, or None where it states none.
        doubt: The error to raise for a new dataset, if another reading is as likely.
    """

    def __init__(
        self, table: Table, taken: Collection[int | None], files: Iterable[str] = ()
    ) -> None:
        self.table = table
        self.columns: list[int] = []
        self.splits: list[str | None] = [None] * len(table.cells[0]) if table.cells else []
        self.doubt: BadSample | None = None
        self._is_chosen = "split" in table.chosen
        if self._is_chosen:
            chosen = table.chosen_column("split")
            candidates = [] if chosen is None else [chosen]
        else:
            candidates = [column for column in range(len(table.titles)) if column not in taken]
        candidates = [column for column in candidates if table.values(column)]
        self._read_words(candidates)
        if not self.columns:
            self._read_flags(candidates)
        if not self.columns and not self.doubt:
            self._doubt_other_values(candidates)
        named = split_of(table.file)
        files_decide = named in ("val", "test") or (named and "val" in map(split_of, files))
        if files_decide and self.columns and not any(map(self._has_split_title, self.columns)):
            self.splits = [None] * len(self.splits)
            self.doubt = None

    def _read_words(self, candidates: list[int]) -> None:
        for column in candidates:
            split_by_value = _splits_named_by(self.table.values(column))
            if self._has_split_title(column):  # Then train_aug is for training too.
                split_by_value = {v: split or split_of(v) for v, split in split_by_value.items()}
            unknown = [value for value, split in split_by_value.items() if split is None]
            if len(unknown) == len(split_by_value):
                continue
            splits = [split_by_value.get(cell) for cell in self.table.cells[column]]
            if unknown and not self._has_split_title(column):
                if splits.count(None) > len(splits) / 2:
                    continue  # A few of its values may well be a train, or a test.
                self._doubt(column, f"has splits, but also {format_list(sorted(unknown))}")
            if self.columns and splits != self.splits:
                titles = [self.table.titles[index] for index in (self.columns[0], column)]
                problem = f"{' and '.join(titles)} give different splits"
                self.doubt = unclear(self.table, problem, "split", dict.fromkeys(titles, ""))
            if not self.columns:
                # Rows of any other part, such as "unused", are then reported as in no split.
                self.splits = [
                    split or (OTHER_SPLIT if cell else None)
                    for split, cell in zip(splits, self.table.cells[column], strict=True)
                ]
            self.columns.append(column)

    def _read_flags(self, candidates: list[int]) -> None:
        flags = {}
        for column in candidates:
            title = self.table.titles[column]
            split = _splits_named_by([title])[title] or ("val" if self._is_chosen else None)
            values = set(map(as_boolean, self.table.values(column))) if split else set()
            if "" in self.table.cells[column]:
                values.add(False)
            if split and values == {True, False}:
                flags[column] = split
            elif values == {True, False, None}:
                others = [cell for cell in self.table.values(column) if as_boolean(cell) is None]
                problem = f"`{title}` has {format_list(sorted(others))} besides yes and no"
                readings = {NO_COLUMN: "to ignore it, or correct those"}
                self.doubt = unclear(self.table, problem, "split", readings)
        if not flags:
            return
        # Where no column marks the training rows, they are the rest.
        rest: str | None = "train"
        if "train" in flags.values():
            rest = "test" if "val" in flags.values() else "val"
        self.splits = [rest] * len(self.splits)
        for column, split in flags.items():
            marked = [row for row, cell in enumerate(self.table.cells[column]) if as_boolean(cell)]
            for row in marked:
                self.splits[row] = split
            is_valid = "valid" in title_words(self.table.titles[column])
            if is_valid and len(marked) > len(self.splits) / 2 and not self._is_chosen:
                self._doubt(column, "is true for most rows, and so may not mean validation")
                self.splits = [None] * len(self.splits)
                return
        self.columns = list(flags)

    def _doubt_other_values(self, candidates: list[int]) -> None:
        for column in filter(self._has_split_title, candidates):
            values = sorted(self.table.values(column))
            if len(values) > 1:
                problem = f"`{self.table.titles[column]}` has {format_list(values)}"
                readings = {NO_COLUMN: "to ignore it, or write train, val and test in it"}
                self.doubt = unclear(self.table, problem, "split", readings)

    def _has_split_title(self, column: int) -> bool:
        title = plain_title(self.table.titles[column])
        return self._is_chosen or bool(_SPLIT_TITLES.fullmatch(title))

    def _doubt(self, column: int, problem: str) -> None:
        title = self.table.titles[column]
        readings = {title: "if it gives the splits", NO_COLUMN: "if not"}
        self.doubt = unclear(self.table, f"`{title}` {problem}", "split", readings)


def _splits_named_by(values: Iterable[str]) -> dict[str, str | None]:
    """Return the split that each value names, as "Training set" or "val2017" does, or None."""
    words = {}
    for value in values:
        kept = [word for word in title_words(value) if word not in _FILLER_WORDS]
        words[value] = re.sub(r"^is(?=train|val|test)", "", "".join(kept))
        words[value] = words[value].replace("trainval", "train")
    splits = {value: split_of(word) for value, word in words.items()}
    held_out = "test" if "val" in splits.values() else "val"
    for value, word in words.items():
        if word == "dev":
            splits[value] = "val"
        elif word in _HELD_OUT_WORDS:
            splits[value] = "test" if "dev" in words.values() else held_out
    return splits


def titled_class_columns(table: Table, taken: Collection[int | None]) -> list[int]:
    """Return the columns whose titles suggest the class, likeliest first.

    Of columns that say the same, such as a class's name and its number, only the first is listed.
    """
    titles = list(map(plain_title, table.titles))
    known = [titles.index(t) for t in (*CLASS_TITLES, *_LIKELY_CLASS_TITLES) if t in titles]
    if any(titles[column] in CLASS_TITLES for column in known):  # `name` is then something else.
        known = [column for column in known if titles[column] not in ("name", "target", "choice")]
    possible = possible_class_columns(table, taken)
    known = [column for column in known if column not in taken]
    if not known:
        known = [c for c in possible if _CLASS_WORDS & set(title_words(table.titles[c]))]
    distinct: list[int] = []
    for column in known:
        if not any(group_alike(table.cells[column], table.cells[other]) for other in distinct):
            distinct.append(column)
    return distinct


def possible_class_columns(table: Table, taken: Collection[int | None]) -> list[int]:
    """Return the columns that hold words or whole numbers, and have no other known meaning."""
    columns = []
    for column, title in enumerate(table.titles):
        words, values = title_words(title), table.values(column)
        is_known = not words or words == ["id"] or has_other_meaning(title)
        has_fractions = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value) for value in values)
        if values and not (column in taken or is_known or has_fractions or is_about_credits(title)):
            columns.append(column)
    return columns


def column_of_classes(
    table: Table, columns: Iterable[int], classes: Sequence[str] | None
) -> int | None:
    """Return the only one of these columns that holds nothing but the dataset's known classes."""
    known = set(map(normalize_name, classes or ()))
    fitting = []
    for column in columns:
        names = set(map(normalize_name, table.values(column)))
        if names and names <= known:
            fitting.append(column)
    return fitting[0] if len(fitting) == 1 else None


def group_alike(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether each value of one sequence always goes with one value of the other."""
    pairs = set(zip(first, second, strict=True))
    return len(pairs) == len(set(first)) == len(set(second))
