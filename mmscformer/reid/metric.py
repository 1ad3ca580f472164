"""Scores retrieval between the modalities, over the ten trials."""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS
from PIL import Image, ImageOps
from torch import Tensor

from ..data.drawing import check_overwrite_images, draw_sheet, save_drawing
from ..data.images import read_image
from ..errors import ConfigError, DataError
from .datasets import PROTOCOLS, Shot

RANKS = (1, 10, 20)
_QUERIES, _TOP = 8, 10
_SIZE, _BORDER = (104, 200), 5
_QUERY, _CORRECT, _WRONG = "#222222", "#1a9850", "#d73027"


@METRICS.register_module()
class CrossModalRetrieval(BaseMetric):
    """``<protocol>/rank-1``, ``rank-10``, ``rank-20``, ``mAP`` and ``mINP``, by cosine similarity.

    ``retrieval_seconds`` is the time that ranking and scoring took, for all the trials.

    Args:
        protocols: Names in ``PROTOCOLS``.
        show_dir: A folder for images of some queries beside their top ten.
    """

    default_prefix = ""

    def __init__(self, protocols: Sequence[str], show_dir: str | None = None) -> None:
        super().__init__()
        if not protocols or not set(protocols) <= set(PROTOCOLS):
            raise ConfigError(f"protocols must be some of {list(PROTOCOLS)}, not {protocols!r}.")
        self.protocols, self.show_dir = protocols, show_dir
        check_overwrite_images(Path(show_dir, f"{name}.png") for name in protocols if show_dir)

    def process(self, data_batch: object, data_samples: Sequence[dict[str, Any]]) -> None:
        self.results += [(each["shot"], each["feature"].cpu().numpy()) for each in data_samples]

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        started = time.perf_counter()
        metrics: dict[str, float] = {}
        first_trials: dict[str, tuple[Sequence[int], Sequence[int], Ranking]] = {}
        shots = [Shot(*shot) for shot, _ in results]
        features = torch.stack([torch.from_numpy(feature) for _, feature in results])
        identities, cameras = torch.tensor([(shot.identity, shot.camera) for shot in shots]).T
        for name in self.protocols:
            protocol, trials = PROTOCOLS[name], []
            queries = protocol.queries(shots)
            sought, sought_ids, sought_cameras = (
                t[queries] for t in (features, identities, cameras)
            )
            for gallery in protocol.galleries(shots):
                is_same = sought_ids[:, None] == identities[gallery]
                dropped = protocol.drops(sought_cameras[:, None], cameras[gallery], is_same)
                ranking = rank(
                    sought @ features[gallery].T, sought_ids, identities[gallery], dropped
                )
                if not ranking.is_correct.any():
                    raise DataError(
                        f"Under {name}, no query's person is in the gallery. Check that the test "
                        "people have images in both modalities, and that the set is the config's."
                    )
                trials.append(score(ranking))
                first_trials.setdefault(name, (queries, gallery, ranking))
            metrics |= {f"{name}/{key}": fmean(each[key] for each in trials) for key in trials[0]}
        metrics["retrieval_seconds"] = time.perf_counter() - started
        for name, trial in first_trials.items() if self.show_dir else ():
            draw_rankings(Path(self.show_dir or "", f"{name}.png"), shots, *trial)
        return metrics


class Ranking(NamedTuple):
    """Each is (queries, gallery), with the best match first and the dropped pairs last."""

    order: Tensor  # Places in the gallery.
    identities: Tensor
    is_kept: Tensor
    is_correct: Tensor


def rank(similarity: Tensor, query_ids: Tensor, gallery_ids: Tensor, dropped: Tensor) -> Ranking:
    order = similarity.masked_fill(dropped, -torch.inf).argsort(dim=1, descending=True, stable=True)
    identities, is_kept = gallery_ids[order], ~dropped.gather(1, order)
    return Ranking(order, identities, is_kept, is_kept & (identities == query_ids[:, None]))


def score(ranking: Ranking) -> dict[str, float]:
    """rank-1, -10, -20, mAP and mINP in per cent, over the queries that have a correct image."""
    is_scored = ranking.is_correct.any(1)
    identities, is_correct = ranking.identities[is_scored], ranking.is_correct[is_scored]
    length = is_correct.shape[1]
    places = torch.arange(1, length + 1).expand_as(is_correct)
    found = is_correct.sum(1).double()
    precision = (is_correct.cumsum(1).double() / places * is_correct).sum(1) / found
    penalty = found / (places * is_correct).amax(1)

    # CMC counts people, not images: those who appear before the first correct image.
    people, person = ranking.identities[0].unique(), identities.contiguous()
    never = torch.full((len(person), len(people)), length + 1)
    first_seen = never.scatter_reduce(1, torch.searchsorted(people, person), places, "amin")
    first_correct = places.masked_fill(~is_correct, length + 1).amin(1, keepdim=True)
    ahead = (first_seen < first_correct).sum(1)
    values = {f"rank-{k}": (ahead < k).double() for k in RANKS} | {
        "mAP": precision,
        "mINP": penalty,
    }
    return {name: 100 * float(each.mean()) for name, each in values.items()}


def draw_rankings(
    path: Path,
    shots: Sequence[Shot],
    queries: Sequence[int],
    gallery: Sequence[int],
    ranking: Ranking,
) -> None:
    """One row for each of some evenly spread queries that have a correct image to find."""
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
    image = Image.fromarray(read_image(shot.path)[..., ::-1]).resize(_SIZE)
    return ImageOps.expand(image, _BORDER, colour)
