"""Whatever happened to the scans before, `encode` and `prune --force` leave exactly their present latents."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from monai_ext.data import CacheError, LatentCache, Preprocessing
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.workflows import Runtime, encode, prune_cache
from tests.encoding import CONFIG
from tests.scans import ct_image, voxels, write_json, write_scan

FOLDERS = st.sampled_from("pqr")
FILES = st.builds("{}/{}.nii".format, FOLDERS, st.sampled_from("ab"))
WAYS = st.sampled_from(["folder", "files", "one.json", "two.json"])
STEPS = st.one_of(
    st.tuples(st.just("write"), FILES, st.integers(0, 3)),
    st.tuples(st.sampled_from(["delete", "touch", "damage"]), FILES),
    st.tuples(st.sampled_from(["move", "copy", "swap"]), FILES, FILES),
    st.tuples(st.sampled_from(["move", "copy", "swap"]), FOLDERS, FOLDERS),
    st.tuples(st.just("encode"), WAYS, st.integers(1, 2), st.booleans()),
    st.tuples(st.just("prune"), st.booleans()),
)
VAE = AutoencoderKlMaisi(**CONFIG)


class Transparent(Runtime):
    """Its latent is the image itself, so that a latent shows which scan it was made from."""

    def load(self, weights):
        return VAE

    def encode(self, vae, image):
        return image, torch.ones_like(image)


class Project:
    def __init__(self, folder):
        self.folder, self.scans = folder, folder / "scans"
        for seed, name in enumerate(["p/a.nii", "p/b.nii", "q/a.nii"]):
            self.write(name, seed)
        self.encode("one.json", 1, False)

    def files(self):
        return sorted(self.scans.glob("*/*.nii"))

    def write(self, name, seed):
        write_scan(self.scans / name, voxels((4, 4, 4), seed))

    def delete(self, name):
        (self.scans / name).unlink(missing_ok=True)

    def touch(self, name):
        if (self.scans / name).exists():
            (self.scans / name).touch()

    def damage(self, name):
        for file in self.folder.glob(f"cache/entries/{Path(name).stem}-*"):
            file.write_bytes(b"")

    def move(self, source, target, transfer=shutil.move):
        source, target = self.scans / source, self.scans / target
        if source.exists() and source != target:
            shutil.rmtree(target, ignore_errors=True)
            target.parent.mkdir(exist_ok=True)
            transfer(source, target)

    def copy(self, source, target):
        self.move(source, target, shutil.copy2 if "/" in source else shutil.copytree)

    def swap(self, first, second):
        for source, target in ((first, "aside"), (second, first), ("aside", second)):
            self.move(source, target)

    def encode(self, way, stride, flip):
        inputs = files = self.files()[::stride]
        if way != "files":
            inputs = self.scans if way == "folder" else write_json(self.folder / way, list(map(str, files)))
        if files:
            options = {"preprocessing": Preprocessing(pad_to=4), "runtime": Transparent(device="cpu")}
            encode(inputs, "unused", self.folder / "cache", modality="ct", flips=["x"] * flip, **options)

    def prune(self, force):
        with suppress(CacheError):  # Without force, it refuses to empty the cache.
            prune_cache(self.folder / "cache", force=force)


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.lists(STEPS, max_size=8), WAYS)
@example([("swap", "p", "q")], "folder")
@example([("move", "p", "r"), ("write", "r/a.nii", 3)], "folder")
@example([("encode", "one.json", 2, True)], "files")
@example([("encode", "files", 1, True), ("write", "p/a.nii", 3), ("damage", "p/b.nii")], "two.json")
def test_any_history_ends_with_the_latents_of_the_scans_as_they_are(steps, way):
    check_history(steps, way)


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(STEPS, max_size=8), WAYS)
def test_many_more_histories(steps, way):
    check_history(steps, way)


def check_history(steps, way):
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        project = Project(Path(folder).resolve())
        for name, *arguments in [*steps, ("encode", way, 1, False), ("prune", True)]:
            getattr(project, name)(*arguments)

        cache, served = LatentCache(project.folder / "cache"), []
        for entry, mu, _ in map(cache.read, cache.entries()):
            now = np.frombuffer(entry.scan.path.read_bytes()[-128:], np.int16).reshape(4, 4, 4, order="F")
            np.testing.assert_allclose(mu, ct_image(now[::-1] if entry.flip else now)[:, :4, :4, :4], atol=1e-6)
            served.append((entry.scan.path, entry.flip))
        assert [path for path, flip in served if not flip] == project.files()
        assert len(set(served)) == len(served)
