"""Parses the RUN arguments of training_step.py and whole_job.py."""

import os
import shlex


def arguments_and_environment(run: str) -> tuple[list[str], dict[str, str]]:
    """Return a run's arguments and environment. @FOLDER selects the package in that checkout."""
    words = shlex.split(run)
    checkouts = [word[1:] for word in words if word.startswith("@")]
    paths = {"PYTHONPATH": os.pathsep.join(checkouts)} if checkouts else {}
    return [word for word in words if not word.startswith("@")], {**os.environ, **paths}
