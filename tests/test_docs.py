"""The docs' links lead somewhere, and the README's examples work."""

import re
import shlex
from pathlib import Path

import pytest
from mmengine.registry import DefaultScope

import mmscformer
from mmscformer.cli import build_parser
from mmscformer.engine.config import find_config
from mmscformer.inference.load_model import build_model
from mmscformer.tasks import task_of

from .helpers import REPO

PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted((REPO / "docs").glob("*.md"))]
PAGES.append(REPO / "mmscformer/checkpoint/starters/README.md")
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def anchors(page):
    """Return the headings as GitHub names them."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_dead(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


@every_page
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    assert [link for link in links if is_dead(link, page)] == []


def test_pages_that_the_code_names():
    files = [
        file for folder in ("mmscformer", "configs") for file in REPO.glob(f"{folder}/**/*.py")
    ]
    links = {
        link for file in files for link in re.findall(r"docs/[\w-]+\.md[#\w-]*", file.read_text())
    }
    assert links
    assert [link for link in links if is_dead(link, REPO / "README.md")] == []


@every_page
def test_commands_have_real_flags_and_configs(page):
    lines = "".join(code_blocks(page, "bash")).replace("\\\n", " ").splitlines()
    for line in lines:
        line = re.sub(r"^python tools/(\w+)\.py", r"mmscformer \1", line).partition(" > ")[0]
        if line.startswith("mmscformer "):
            args = build_parser().parse_args(shlex.split(line, comments=True)[1:])
            config = getattr(args, "config", None) or ""
            if config.startswith("configs/"):
                assert find_config(REPO / config).is_file()


def test_the_readmes_drop_in_config_trains():
    (source,) = code_blocks(REPO / "README.md", "python")
    Path("mine.py").write_text(source)
    cfg = mmscformer.load_config("mine.py")
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = build_model(cfg)
        model.init_weights()
        batch, _ = task_of(cfg).dummy_batches(model, (3, 64, 64))
        loss, _ = model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))
    assert model.backbone.has_loaded_weights
    assert loss.isfinite()


def test_the_backbone_example_prints_what_it_says(capsys):
    source = code_blocks(REPO / "docs/backbone.md", "python")[0]
    exec(source, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"  # (.*)", source)
