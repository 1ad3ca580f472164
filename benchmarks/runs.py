"""How the scripts that compare releases read a run."""

import os
import shlex


def arguments_and_environment(run: str) -> tuple[list[str], dict[str, str]]:
    """A word @FOLDER is no argument: it makes the command use the package in that checkout."""
    words = shlex.split(run)
    checkouts = [word[1:] for word in words if word.startswith("@")]
    paths = {"PYTHONPATH": os.pathsep.join(checkouts)} if checkouts else {}
    return [word for word in words if not word.startswith("@")], {**os.environ, **paths}
