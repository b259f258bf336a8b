"""The examples in the manual run as they stand."""

import re
from pathlib import Path

import pytest

from monai_ext.cli import main
from tests.encoding import weights
from tests.scans import write_scan

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["quickstart.md", "migration.md", "large-volumes.md", "cache.md", "cli.md"])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights(tmp_path).rename("maisi-v1")
    ((_, datalist),) = blocks("inputs.md")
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
