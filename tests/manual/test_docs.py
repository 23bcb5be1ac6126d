"""Runs every Python block of the manual, follows its links, and finds the messages it quotes."""

import ast
import re
from pathlib import Path

import pytest
import torch
from cluster import grid, on
from torch.utils.data import DataLoader

import gradnorm
from gradnorm.cli.transformer import Transformer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(*pages):
    return [
        pytest.param(code, id=f"{page.stem}-{at}")
        for page in pages
        for at, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    ]


def run(code, **names):
    model, loader = Transformer(64, 16, 2), DataLoader(torch.randint(64, (12, 9)), 4)
    optimizer = torch.optim.AdamW(model.parameters())
    names |= {"torch": torch, "gradnorm": gradnorm, "device": "cpu", "loader": loader}
    names |= {"model": model, "optimizer": optimizer, "batch": next(iter(loader))}
    exec(code, names | {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)})
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")
@pytest.mark.parametrize("code", blocks(*(page for page in PAGES if page.stem != "distributed")))
def test_block(code, tmp_path, monkeypatch):
    import lightning
    from lightning_runs import Module
    from transformers_runs import trainer

    monkeypatch.chdir(tmp_path)
    run(code, trainer=trainer(tmp_path), lightning=lightning, module=Module())


@on(2, nccl=False)
@pytest.mark.parametrize("code", blocks(ROOT / "docs/distributed.md"))
def test_distributed_block(ranks, code):
    run(code, model_parallel_group=grid(ranks, "dp").get_group())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_every_quoted_message_is_in_the_source():
    strings = []
    for path in ROOT.glob("gradnorm/**/*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        strings += [
            str(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in docstrings
        ]
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/errors.md").read_text(), re.M)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    assert quotes
    assert [quote for quote in quotes if not any(quote in string for string in strings)] == []
