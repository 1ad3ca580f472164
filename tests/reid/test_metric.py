import random
from statistics import fmean

import numpy as np
import pytest
import torch

from mmscformer.errors import DataError
from mmscformer.reid.datasets import PROTOCOLS, Shot
from mmscformer.reid.metric import CrossModalRetrieval, rank, score


def scored(protocol, queries, gallery):
    """Score lists of (person, camera). Every query ranks the gallery in the order given."""
    (query_ids, query_cameras), (ids, cameras) = torch.tensor(queries).T, torch.tensor(gallery).T
    dropped = PROTOCOLS[protocol].drops(query_cameras[:, None], cameras, query_ids[:, None] == ids)
    similarity = -torch.arange(len(gallery)).float().expand(len(queries), -1)
    return score(rank(similarity, query_ids, ids, dropped))


def test_sysu_drops_all_of_camera_2_for_camera_3():
    gallery = [(9, 2), (1, 1), (1, 2), (8, 4), (1, 5)]
    # From camera 6: matches at ranks 2, 3 and 5. From camera 3: at 1 and 3, of the three left.
    assert scored("sysu_all", [(1, 6)], gallery) == pytest.approx(
        {
            "rank-1": 0,
            "rank-10": 100,
            "rank-20": 100,
            "mAP": 100 * (1 / 2 + 2 / 3 + 3 / 5) / 3,
            "mINP": 60,
        }
    )
    from_3 = scored("sysu_all", [(1, 3)], gallery)
    assert [from_3[key] for key in ("rank-1", "mAP", "mINP")] == pytest.approx(
        [100, 250 / 3, 200 / 3]
    )


def test_llcm_drops_only_the_same_person_in_the_same_camera():
    result = scored("llcm_ir_to_vis", [(1, 4)], [(1, 4), (2, 4), (1, 5)])
    assert (result["rank-1"], result["mAP"], result["mINP"]) == (0, 50, 50)


def test_cmc_counts_each_person_once():
    nine_people_twice = [(person, camera) for person in range(2, 11) for camera in (1, 4)]
    result = scored("sysu_all", [(1, 6)], [*nine_people_twice, (1, 1)])
    assert (result["rank-10"], result["mAP"]) == (100, pytest.approx(100 / 19))
    assert scored("sysu_all", [(1, 6)], [*nine_people_twice, (11, 1), (1, 1)])["rank-10"] == 0


def test_a_query_with_no_match_is_left_out():
    # Person 7 is absent, and person 2's only image is dropped.
    assert set(scored("sysu_all", [(1, 6), (7, 6), (2, 3)], [(1, 1), (2, 2)]).values()) == {100}


def naive(name, shots, features):
    infrared_queries = name != "llcm_vis_to_ir"
    cameras = {"sysu_all": [1, 2, 4, 5], "sysu_indoor": [1, 2]}.get(name, range(1, 10))
    trials = []
    for trial in range(10):
        random.seed(trial)
        gallery, rows = [], []
        for identity in sorted({shot.identity for shot in shots}):
            for camera in cameras:
                wanted = (identity, camera, not infrared_queries)
                folder = sorted(shot for shot in shots if shot[1:] == wanted)
                if folder:
                    gallery.append(random.choice(folder))
        for query in (shot for shot in shots if shot.infrared == infrared_queries):
            ranked = sorted(gallery, key=lambda shot: -features[shot] @ features[query])
            if name.startswith("sysu"):
                ranked = [shot for shot in ranked if (query.camera, shot.camera) != (3, 2)]
            else:
                ranked = [shot for shot in ranked if shot[1:3] != query[1:3]]
            hits = [place for place, s in enumerate(ranked, 1) if s.identity == query.identity]
            if hits:
                people = list(dict.fromkeys(shot.identity for shot in ranked))
                precision = fmean(count / place for count, place in enumerate(hits, 1))
                found = [query.identity in people[:k] for k in (1, 10, 20)]
                rows.append([*found, precision, len(hits) / hits[-1]])
        trials.append(np.mean(rows, 0))
    return 100 * np.mean(trials, 0)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", PROTOCOLS)
def test_against_a_naive_loop(name, seed):
    rng = np.random.default_rng(seed)
    views = [(camera, camera in (3, 6)) for camera in range(1, 7)]
    views = views if "sysu" in name else [(c, kind) for c in (1, 2, 9) for kind in (False, True)]
    shots = [
        Shot(f"{kind}/cam{camera}/{identity}/{number}.jpg", identity, camera, kind)
        for identity in range(0, 78, 3)
        for camera, kind in views
        for number in range(rng.integers(0, 3))
    ]
    shots = [shots[i] for i in rng.permutation(len(shots))]
    features = {shot: rng.normal(size=4) + np.sin(shot.identity * np.arange(4)) for shot in shots}
    metrics = CrossModalRetrieval([name]).compute_metrics(list(features.items()))
    assert list(metrics.values())[:5] == pytest.approx(naive(name, shots, features))


def test_an_empty_gallery_is_explained():
    with pytest.raises(DataError, match="no query's person is in the gallery"):
        CrossModalRetrieval(["sysu_indoor"]).compute_metrics(
            [(Shot("a", 1, 3, True), np.ones(2)), (Shot("b", 1, 4, False), np.ones(2))]
        )
