"""The examples in the manual run as they stand."""

import re
from pathlib import Path

import pytest

from monai_ext.cli import main
from tests.encoding import encode, weights
from tests.scans import write_json, write_scan

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", ["quickstart.md", "migration.md", "large-volumes.md", "cache.md", "cli.md", "inputs.md"]
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights(tmp_path).rename("maisi-v1")
    datalist = dict(reversed(blocks("inputs.md")))["json"]
    Path("datalist.json").write_text(datalist)
    for seed, name in enumerate(["scans/a.nii.gz", *re.findall(r'"([\w/]+\.nii\.gz)"', datalist)]):
        write_scan(tmp_path / name, seed=seed)

    for language, text in blocks(page):
        if language == "python":
            exec(text, {})
        for line in re.findall(r"^monai-ext (.*)", text, re.MULTILINE):
            assert main(line.split()) == 0
    if page not in ("migration.md", "large-volumes.md"):
        assert list(tmp_path.glob("cache/entries/*"))


def test_the_training_loop_of_the_cache_page_gets_fresh_noise_in_every_epoch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scan(tmp_path / "a.nii")
    encode(write_json(tmp_path / "list.json", [{"image": "a.nii", "top_region_index": [1, 0, 0, 0]}]), tmp_path)
    loop = next(text for language, text in blocks("cache.md") if language == "python")
    exec(f"{loop}        seen.add(latents.sum().item())", {"seen": (seen := set())})
    assert len(seen) == 10


def test_the_format_page_reads_a_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    encode(write_scan(tmp_path / "a.nii"), tmp_path)
    exec(dict(blocks("cache-format.md"))["python"], {})
    assert "a.nii  torch.Size([4, 8, 8, 8])" in capsys.readouterr().out
