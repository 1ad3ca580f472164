"""Scores retrieval between the modalities, over the ten trials."""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS

from ..config.datasets import metric_configs
from ..data.drawing import refuse_foreign_pictures
from ..errors import ConfigError, DataError
from .drawing import draw_rankings
from .layouts import Shot
from .protocols import PROTOCOLS
from .ranking import Ranking, rank, score


@METRICS.register_module()
class CrossModalRetrieval(BaseMetric):
    """``<protocol>/rank-1``, ``rank-10``, ``rank-20``, ``mAP`` and ``mINP``, by cosine similarity.

    ``retrieval_seconds`` is the time that ranking and scoring took, for all the trials.

    Args:
        protocols: Names in ``PROTOCOLS``.
        show_dir: A folder for pictures of some queries beside their top ten.
    """

    default_prefix = ""

    def __init__(self, protocols: Sequence[str], show_dir: str | None = None) -> None:
        super().__init__()
        if not protocols or not set(protocols) <= set(PROTOCOLS):
            raise ConfigError(f"protocols must be some of {list(PROTOCOLS)}, not {protocols!r}.")
        self.protocols, self.show_dir = protocols, show_dir
        refuse_foreign_pictures(Path(show_dir, f"{name}.png") for name in protocols if show_dir)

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
                        "people have pictures in both modalities, and that the set is the config's."
                    )
                trials.append(score(ranking))
                first_trials.setdefault(name, (queries, gallery, ranking))
            metrics |= {f"{name}/{key}": fmean(each[key] for each in trials) for key in trials[0]}
        metrics["retrieval_seconds"] = time.perf_counter() - started
        for name, trial in first_trials.items() if self.show_dir else ():
            draw_rankings(Path(self.show_dir or "", f"{name}.png"), shots, *trial)
        return metrics


def show_rankings(cfg: Config, folder: Path) -> None:
    for metric in metric_configs(cfg.test_evaluator):
        metric["show_dir"] = str(folder)
