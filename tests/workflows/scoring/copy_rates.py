"""The manual's rates of copies found: `python -m tests.workflows.scoring.copy_rates hippocampus|ct [COUNT]`."""

import csv
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import nibabel as nib
import numpy as np

from monai_ext.workflows import score
from tests.scans import write_json, write_scan
from tests.workflows.scoring.planted import CHANGES
from tests.workflows.scoring.sets import real_cubes, sharpness


def hippocampus(data):
    """Every other patient is real. Returns the real scans, the others, and the value of air."""
    sets = [], []
    for path in sorted((data / "hippocampus/images").iterdir()):
        patient = (int(path.name[12:15]) + 1) // 2
        image, labels = (nib.load(data / "hippocampus" / kind / path.name).get_fdata() for kind in ("images", "labels"))
        sets[patient % 2].append((image, labels > 0, patient))
    return *sets, 0


def ct(data):
    """Cubes of two patients are real, and those of two others aren't. Each has a ball as its mask."""
    ball = np.linalg.norm(np.indices([32] * 3) - 14, axis=0) < 10
    names = ("abdomen_pelvis_3mm", "shoulder"), ("chest_1p5mm", "lumbar_spine_pir")
    return *([(cube, ball, None) for name in each for cube in real_cubes(data, name)] for each in names), -1000


def rates(data, name, count, folder):
    """For each kind of sample, how many there are, and how many `score` calls a copy of the right scan."""
    real, others, air = {"hippocampus": hippocampus, "ct": ct}[name](data)
    others = others[: 7 * count]
    random = np.random.default_rng(1)
    samples = [("other", image, None) for image, _, _ in others]
    samples += [("other_erased", np.where(mask, image, air), None) for image, mask, _ in others]
    for change in CHANGES:
        samples += [(change.__name__, change(real[n][0], random), n) for n in random.choice(len(real), count, False)]
    samples += [("erased", np.where(real[n][1], real[n][0], air), n) for n in random.choice(len(real), count, False)]

    def write(path, image):
        return str(write_scan(folder / path, image.astype(np.float32), np.eye(4)))

    entries = [{"image": write(f"real/{n}.nii", image), "patient": who} for n, (image, _, who) in enumerate(real)]
    write_json(folder / "real.json", entries)
    truth = {write(f"synth/{kind}_{n}.nii", image): (kind, source) for n, (kind, image, source) in enumerate(samples)}
    modality = "ct" if air else "mri"
    score(folder / "synth", folder / "real.json", folder, modality=modality, features=sharpness, slices=2)
    found = defaultdict(list)
    with (folder / "score.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            kind, source = truth[row["sample"]]
            is_right = source is None or row["nearest_real"] == entries[source]["image"]
            found[kind].append(row["copy"] == "True" and is_right)
    return {kind: (sum(each), len(each)) for kind, each in found.items()}


if __name__ == "__main__":
    folder = Path(tempfile.mkdtemp())
    count = int(sys.argv[2]) if sys.argv[2:] else 20
    for kind, (copies, total) in rates(Path(os.environ["MONAI_EXT_DATA"]), sys.argv[1], count, folder).items():
        print(f"{kind:20}{copies} of {total}")
    print(f"That took {time.process_time():.0f} s of processor time. The files are in {folder}.")
