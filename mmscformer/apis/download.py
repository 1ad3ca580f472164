"""Downloads the parts of COCO and ADE20K that the recipes read, from their publishers."""

import json
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..console import with_progress
from ..errors import ConfigError, DataError
from ..fileio import PathLike, expands_home, lock_folder
from .fetching import RUN_AGAIN, check_md5, fetch_file, remote_size


@dataclass(frozen=True)
class Archive:
    """A published zip file.

    Attributes:
        url: Where to download it.
        contents: What to unpack, with the expected count: the number of files for a pattern such
            as ``val2017/*.jpg``, and the number of images for a COCO annotation file.
        md5: The checksum of a download, as other libraries record it. The publishers give none.
        top_folder: The folder inside it that becomes the data root.
    """

    url: str
    contents: Mapping[str, int]
    md5: str | None = None
    top_folder: str = ""

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).name


_COCO = "http://images.cocodataset.org"
# Each dataset's data root in the bundled configs, and its archives.
DATASETS = {
    "coco": (
        "data/coco",
        [
            Archive(
                f"{_COCO}/annotations/annotations_trainval2017.zip",
                {
                    "annotations/instances_train2017.json": 118_287,
                    "annotations/instances_val2017.json": 5_000,
                },
                "f4bbac642086de4f52a3fdda2de5fa2c",
            ),
            Archive(
                f"{_COCO}/zips/val2017.zip",
                {"val2017/*.jpg": 5_000},
                "442b8da7639aecaf257c1dceb8ba8c80",
            ),
            Archive(
                f"{_COCO}/zips/train2017.zip",
                {"train2017/*.jpg": 118_287},
                "cced6f7f71b7629ddf16f17bbcfab6b2",
            ),
        ],
    ),
    "ade20k": (
        "data/ade/ADEChallengeData2016",
        [
            Archive(
                "http://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip",
                {
                    "images/training/*.jpg": 20_210,
                    "images/validation/*.jpg": 2_000,
                    "annotations/training/*.png": 20_210,
                    "annotations/validation/*.png": 2_000,
                },
                "7328b3957e407ddae1d3cbf487f149ef",
                top_folder="ADEChallengeData2016/",
            )
        ],
    ),
}
_SCRATCH_DIR = ".mmscformer_download"


@expands_home
def download(dataset: str, data_root: PathLike | None = None) -> Path:
    """Download, unpack and verify what is missing of a dataset, and return its folder.

    An interrupted call continues where it stopped. If the publisher's zip file is already in the
    folder, it is used instead of a download. No existing file is replaced.

    Args:
        dataset: coco or ade20k.
        data_root: The folder, as for ``train``. By default where the bundled configs look.
    """
    if dataset not in DATASETS:
        raise ConfigError(f"There is no dataset {dataset!r}. Use {' or '.join(DATASETS)}.")
    default_root, archives = DATASETS[dataset]
    root = Path(data_root or default_root)
    missing = [archive for archive in archives if _describe_missing(archive, root)]
    if not missing:
        return root
    scratch = root / _SCRATCH_DIR
    with lock_folder(scratch, "--data-root"):
        to_fetch = [archive for archive in missing if not (root / archive.name).is_file()]
        sizes = {archive.name: remote_size(archive.url, root) for archive in to_fetch}
        fetched = sum(file.stat().st_size for file in scratch.glob("*.zip"))
        unpacked = sum(
            file.stat().st_size
            for archive in to_fetch
            for pattern in archive.contents
            for file in root.glob(pattern)
        )
        # Images do not compress, so unpacking takes as much room again.
        _check_space(root, 2 * sum(sizes.values()) - fetched - unpacked)
        for archive in missing:
            file = (scratch if archive in to_fetch else root) / archive.name
            if archive in to_fetch:
                fetch_file(archive.url, file, sizes[archive.name])
                if archive.md5:
                    check_md5(file, archive.md5, root)
            _unpack(archive, file, root)
            problem = _describe_missing(archive, root)
            if problem:
                raise DataError(
                    f"After unpacking {file}, {problem}. It is not the published archive: "
                    "delete it, and run the command again."
                )
            (scratch / archive.name).unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)
    return root


def _describe_missing(archive: Archive, root: Path) -> str | None:
    """Describe what ``root`` lacks of the archive, or return None if it is complete.

    Extra images raise a DataError, because downloading would not remove them.
    """
    for pattern, expected in archive.contents.items():
        if "*" in pattern:
            count = sum(not file.name.startswith(".") for file in root.glob(pattern))
        else:
            count = _count_coco_images(root / pattern)
        found = f"{root / pattern} has {count:,} images, where the published set has {expected:,}"
        if count > expected:
            raise DataError(f"{found}. Move the others away, or choose another --data-root.")
        if count < expected:
            return found
    return None


def _count_coco_images(file: Path) -> int:
    try:
        # Dropping each record as it is parsed saves gigabytes.
        return json.loads(file.read_bytes(), object_hook=lambda d: len(d.get("images", ())))
    except (FileNotFoundError, ValueError):
        return 0


def _check_space(root: Path, needed: int) -> None:
    free = shutil.disk_usage(root).free
    if needed > free:
        raise DataError(
            f"This needs {needed / 1e9:.1f} GB in {root}, and {free / 1e9:.1f} GB are free. Make "
            "room, or choose another --data-root."
        )


def _unpack(archive: Archive, file: Path, root: Path) -> None:
    try:
        with zipfile.ZipFile(file) as source:
            members = _members_to_write(archive, source, root)
            _check_space(root, sum(member.file_size for member in members.values()))
            for target, member in with_progress(members.items(), f"Unpacking {file.name}"):
                target.parent.mkdir(parents=True, exist_ok=True)
                partial = target.with_name(f"{_SCRATCH_DIR}.partial")
                with source.open(member) as packed, partial.open("wb") as stream:
                    shutil.copyfileobj(packed, stream)
                partial.replace(target)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        is_downloaded = file.parent != root
        if is_downloaded:
            file.unlink()
        remedy = (
            "Run the command again" if is_downloaded else "Delete it, and run the command again"
        )
        raise DataError(f"{file} is damaged ({error}). {remedy} to get a new copy.") from error


def _members_to_write(
    archive: Archive, source: zipfile.ZipFile, root: Path
) -> dict[Path, zipfile.ZipInfo]:
    """Return the members that are still to be unpacked, by target path.

    Only members that match ``archive.contents`` are taken, so none can escape from ``root``.
    """
    patterns = [PurePosixPath(pattern) for pattern in archive.contents]
    members = {}
    for member in source.infolist():
        name = PurePosixPath(member.filename.removeprefix(archive.top_folder))
        if not any(name.parent == p.parent and name.match(p.name) for p in patterns):
            continue
        target = root / name
        if not target.exists():
            members[target] = member
        elif target.stat().st_size != member.file_size:
            raise DataError(
                f"{target} is not the published file of that name. Move it away, or choose "
                f"another --data-root. {RUN_AGAIN}"
            )
    return members
