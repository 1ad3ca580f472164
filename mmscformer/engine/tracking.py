"""Lets a resumed run continue its Weights & Biases or MLflow run."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.visualization import MLflowVisBackend

from ..fileio import write_json

TRACKING_NAME = "tracking.json"


def read_tracking(cfg: Config, work_dir: Path) -> dict[str, str]:
    """Return the ids that the run being resumed has recorded, or {} for a new run."""
    resume = cfg.get("resume")
    if not resume:
        return {}
    folder = work_dir if resume in (True, "auto") else Path(resume).parent
    if not (folder / TRACKING_NAME).is_file():
        return {}
    ids = json.loads((folder / TRACKING_NAME).read_bytes())
    if "mlflow_folder" in ids:
        ids["mlflow_folder"] = str(folder / ids["mlflow_folder"])
    return ids


def continuing(backend: Mapping[str, Any], ids: Mapping[str, str]) -> Mapping[str, Any]:
    """Return a backend's config, changed so that it logs to the recorded run."""
    kind = _kind(backend)
    if kind == "WandbVisBackend" and "wandb" in ids:
        # The config differs on a resume, at least in `resume`.
        resuming = dict(id=ids["wandb"], resume="allow", allow_val_change=True)
        return {**backend, "init_kwargs": resuming | dict(backend.get("init_kwargs") or {})}
    if kind == "MLflowVisBackend" and "mlflow" in ids:
        return {
            "name": kind,
            "save_dir": ids["mlflow_folder"],  # Without a tracking_uri, this is the store.
            **backend,
            "type": _ContinuedMLflowBackend,
            "run_id": ids["mlflow"],
        }
    return backend


def write_tracking(cfg: Config, work_dir: Path, log_dir: Path, before: Mapping[str, str]) -> None:
    """Record the ids of the runs that the config's backends log to."""
    backends = (cfg.get("visualizer") or {}).get("vis_backends") or []
    kinds = {_kind(backend) for backend in backends}
    ids = {}
    if "WandbVisBackend" in kinds:
        ids["wandb"] = sys.modules["wandb"].run.id
    if "MLflowVisBackend" in kinds:
        ids["mlflow"] = sys.modules["mlflow"].active_run().info.run_id
        store = before.get("mlflow_folder", log_dir / "vis_data")
        ids["mlflow_folder"] = os.path.relpath(store, work_dir)
    if ids:
        write_json(work_dir / TRACKING_NAME, ids)


def _kind(backend: Mapping[str, Any]) -> str:
    kind = backend["type"]
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


class _ContinuedMLflowBackend(MLflowVisBackend):
    def __init__(self, run_id: str, **options: Any) -> None:
        super().__init__(**options)
        self.run_id = run_id

    def add_config(self, config: Config, **kwargs: Any) -> None:
        """Open the run. Its parameters stay as they are, since MLflow refuses to change any."""
        self.cfg = config
        # The parent may start a run while it connects, and then takes the id from here.
        os.environ["MLFLOW_RUN_ID"] = self.run_id
        if self.experiment.active_run() is None:
            self.experiment.start_run()
