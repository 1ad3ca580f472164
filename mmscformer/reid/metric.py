"""Scores visible-infrared retrieval, averaged over ten trials, and draws example rankings."""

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
_SHOWN_QUERIES, _SHOWN_MATCHES = 8, 10
_TILE_SIZE, _BORDER = (104, 200), 5
_QUERY_COLOUR, _CORRECT_COLOUR, _WRONG_COLOUR = "#222222", "#1a9850", "#d73027"


@METRICS.register_module()
class CrossModalRetrieval(BaseMetric):
    """Ranks the gallery by cosine similarity, and scores it under each protocol.

    The metrics are ``<protocol>/rank-1``, ``rank-10``, ``rank-20``, ``mAP`` and ``mINP``.
    ``retrieval_seconds`` is the time that ranking and scoring took, for all the trials.

    Args:
        protocols: Names in ``PROTOCOLS``.
        show_dir: A folder in which to draw some queries beside their top ten matches.
    """

    default_prefix = ""

    def __init__(self, protocols: Sequence[str], show_dir: str | None = None) -> None:
        super().__init__()
        if not protocols or not set(protocols) <= set(PROTOCOLS):
            raise ConfigError(f"protocols must be some of {list(PROTOCOLS)}, not {protocols!r}.")
        self.protocols, self.show_dir = protocols, show_dir
        if show_dir:
            check_overwrite_images(Path(show_dir, f"{name}.png") for name in protocols)

    def process(self, data_batch: object, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            self.results.append((sample["shot"], sample["feature"].cpu().numpy()))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        started = time.perf_counter()
        metrics: dict[str, float] = {}
        first_trials: dict[str, tuple[Sequence[int], Sequence[int], Ranking]] = {}
        shots = [Shot(*shot) for shot, _ in results]
        features = torch.stack([torch.from_numpy(feature) for _, feature in results])
        identities, cameras = torch.tensor([(shot.identity, shot.camera) for shot in shots]).T
        for name in self.protocols:
            protocol = PROTOCOLS[name]
            queries = protocol.queries(shots)
            query_features, query_ids = features[queries], identities[queries]
            trials = []
            for gallery in protocol.galleries(shots):
                is_same = query_ids[:, None] == identities[gallery]
                dropped = protocol.drops(cameras[queries][:, None], cameras[gallery], is_same)
                similarity = query_features @ features[gallery].T
                ranking = rank(similarity, query_ids, identities[gallery], dropped)
                if not ranking.is_correct.any():
                    raise DataError(
                        f"Under {name}, no query's person is in the gallery. Check that the test "
                        "people have images in both modalities, and that the config is for this "
                        "dataset."
                    )
                trials.append(score(ranking))
                first_trials.setdefault(name, (queries, gallery, ranking))
            metrics |= {f"{name}/{key}": fmean(trial[key] for trial in trials) for key in trials[0]}
        metrics["retrieval_seconds"] = time.perf_counter() - started
        if self.show_dir:
            for name, trial in first_trials.items():
                draw_rankings(Path(self.show_dir, f"{name}.png"), shots, *trial)
        return metrics


class Ranking(NamedTuple):
    """Tensors of (queries, gallery), with the best match first and the dropped pairs last."""

    order: Tensor  # Indices into the gallery.
    identities: Tensor
    is_kept: Tensor
    is_correct: Tensor


def rank(similarity: Tensor, query_ids: Tensor, gallery_ids: Tensor, dropped: Tensor) -> Ranking:
    order = similarity.masked_fill(dropped, -torch.inf).argsort(dim=1, descending=True, stable=True)
    identities, is_kept = gallery_ids[order], ~dropped.gather(1, order)
    return Ranking(order, identities, is_kept, is_kept & (identities == query_ids[:, None]))


def score(ranking: Ranking) -> dict[str, float]:
    """Return rank-1, -10, -20, mAP and mINP in per cent, over the queries that have a match."""
    is_scored = ranking.is_correct.any(1)
    identities, is_correct = ranking.identities[is_scored], ranking.is_correct[is_scored]
    length = is_correct.shape[1]
    ranks = torch.arange(1, length + 1).expand_as(is_correct)
    num_correct = is_correct.sum(1).double()
    average_precision = (is_correct.cumsum(1).double() / ranks * is_correct).sum(1) / num_correct
    inverse_negative_penalty = num_correct / (ranks * is_correct).amax(1)

    # CMC counts the distinct people, not the images, that come before the first correct match.
    people = ranking.identities[0].unique()
    person_indices = torch.searchsorted(people, identities.contiguous())
    never = torch.full((len(identities), len(people)), length + 1)
    first_seen = never.scatter_reduce(1, person_indices, ranks, "amin")
    first_correct = ranks.masked_fill(~is_correct, length + 1).amin(1, keepdim=True)
    people_ahead = (first_seen < first_correct).sum(1)
    per_query = {f"rank-{k}": (people_ahead < k).double() for k in RANKS}
    per_query |= {"mAP": average_precision, "mINP": inverse_negative_penalty}
    return {name: 100 * float(values.mean()) for name, values in per_query.items()}


def draw_rankings(
    path: Path,
    shots: Sequence[Shot],
    queries: Sequence[int],
    gallery: Sequence[int],
    ranking: Ranking,
) -> None:
    """Draw evenly spaced queries that have a match, one per row, beside their top results."""
    scored = ranking.is_correct.any(1).nonzero()[:, 0].tolist()
    tiles = []
    for position in np.linspace(0, len(scored) - 1, min(_SHOWN_QUERIES, len(scored)), dtype=int):
        row = scored[position]
        query = shots[queries[row]]
        line = [(f"Query {query.identity:04d}", _tile(query, _QUERY_COLOUR))]
        matches = ranking.order[row][ranking.is_kept[row]][:_SHOWN_MATCHES].tolist()
        for number, index in enumerate(matches, 1):
            shot = shots[gallery[index]]
            is_correct = shot.identity == query.identity
            word, colour = ("right", _CORRECT_COLOUR) if is_correct else ("", _WRONG_COLOUR)
            line.append((f"{number}: {shot.identity:04d} {word}", _tile(shot, colour)))
        padding = [("", Image.new("RGB", _TILE_SIZE, "white"))] * (_SHOWN_MATCHES - len(matches))
        tiles += line + padding
    save_drawing(draw_sheet(tiles, _SHOWN_MATCHES + 1, max(_TILE_SIZE) + 2 * _BORDER), path)


def _tile(shot: Shot, colour: str) -> Image.Image:
    image = Image.fromarray(read_image(shot.path)[..., ::-1]).resize(_TILE_SIZE)
    return ImageOps.expand(image, _BORDER, colour)
