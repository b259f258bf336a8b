"""The package as pip installs it, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import pytest

from monai_ext.ops.cpu.native.build import instruction_sets, library_name
from tests.encoding import weights
from tests.scans import write_scan

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, **options)


@pytest.mark.slow
def test_the_wheel_has_every_file_and_runs_the_bundle(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    made = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "*build", "*_demo", "*.so")
    shutil.copytree(ROOT, source, ignore=made)
    python("-m", "build", source)  # The wheel is made from the source distribution, so this checks both.
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, *source.glob("dist/*.whl"))
    installed, written = ({p.relative_to(root) for p in (root / "monai_ext").rglob("*")} for root in (site, source))
    libraries = {Path("monai_ext/ops/cpu/native", library_name(name)) for name in instruction_sets()}
    assert installed == written | libraries

    write_scan(work / "scans/a.nii.gz")
    options = {"cwd": work, "env": {**os.environ, "PYTHONPATH": str(site)}}
    python("-c", f"import monai_ext; assert monai_ext.__file__.startswith({str(site)!r})", **options)
    python(site / "bin/monai-ext", "bundle", "maisi", **options)
    keys = ["--dataset_dir", "scans", "--modality", "ct", "--weights", weights(tmp_path), "--output_dir", "out"]
    python("-m", "monai.bundle", "run", "--config_file", "maisi/configs/inference.yaml", *keys, **options)
    source_scan, result = (nibabel.load(work / folder / "a.nii.gz") for folder in ("scans", "out"))
    assert result.shape == source_scan.shape
    assert (result.affine == source_scan.affine).all()
