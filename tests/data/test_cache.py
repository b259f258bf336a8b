"""A cache under damage, kills, a full disk and several writers."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch

from monai_ext.data import CacheError, LatentCache, LatentDataset
from monai_ext.data.cache import store
from monai_ext.data.cache.store import WritableCache
from monai_ext.workflows import FailedInputsError, verify_cache
from tests.encoding import assert_equal_images, cached, encode, weights
from tests.scans import flip_bit, write_scan, write_scans

FIXTURE = Path(__file__).parents[1] / "fixtures/cache_v1"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write_scans(folder / "scans")
    encode(folder / "scans", folder)
    return folder


@pytest.fixture
def files(original, tmp_path):
    """The entries of a copy of the cache."""
    return LatentCache(shutil.copytree(original / "cache", tmp_path / "cache")).files()


def test_format_1_still_opens():
    plain, flipped = LatentDataset(FIXTURE, sample=False, scale=False, section="validation")
    mu = torch.arange(512.0).reshape(1, 8, 8, 8) / 256
    assert torch.equal(plain["image"], mu)
    assert torch.equal(flipped["image"], -mu)
    assert (plain["id"], flipped["id"], plain["source"]) == ("ct/a.nii", "ct/a.nii:flip-x", "/scans/ct/a.nii")
    assert (plain["modality"], plain["top_region_index"]) == ("ct", [0, 1, 0, 0])
    assert (plain["spacing"].tolist(), plain["extent"].tolist()) == ([1.5, 1, 2.5], [20, 17, 9])
    assert flipped["affine"][0].tolist() == [-1.5, 0, 0, 8.5]
    cache = LatentCache(FIXTURE)
    assert cache.scale_factor == pytest.approx((mu.square().mean().item() + 0.5**2) ** -0.5)
    assert all(cache.read(file)[2].eq(0.5).all() for file in cache.files())


def test_format_2_still_opens():
    cache = LatentCache(FIXTURE.with_name("cache_v2"))
    assert (cache.settings.window, cache.settings.preprocessing["pad_to"]) == ([16, 16, 16], 8)
    (item,) = LatentDataset(cache, sample=False, scale=False)
    assert torch.equal(item["image"], torch.arange(16.0).reshape(2, 2, 2, 2))
    assert (item["id"], item["modality"], item["age"]) == ("t1.nii", "mri_t1, mri_t2", 61)
    (entry,) = cache.entries().values()
    assert entry.scan.paths == (Path("/scans/t1.nii"), Path("/scans/t2.nii"))
    assert entry.scan.other_datalists == ((Path("/scans/b.json"), Path("/scans")),)
    assert entry.geometry.intensity_ranges == [[0, 900], [5, 400]]


def test_a_rank_that_is_late_to_replace_a_cache_spares_the_new_entries(files, tmp_path, monkeypatch):
    old = LatentCache(tmp_path / "cache")
    latents = [old.read(file) for file in files]
    first, late = (WritableCache.claim(old.folder, replace(old.settings, weights="new"), True) for _ in range(2))
    first.write(*latents[0])
    monkeypatch.setattr(store, "load_settings", lambda _: old.settings)  # As it was when the late one looked.
    late.write(*latents[1])
    monkeypatch.undo()
    assert list(verify_cache(old.folder).done) == [str(file) for file in files[:2]]


def test_a_newer_format_is_refused_and_left_alone(files, original, tmp_path):
    file = tmp_path / "cache/cache.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(CacheError, match=r"version 99.*Upgrade"):
        encode(original / "scans", tmp_path, replace=True)
    assert all(file.exists() for file in files)


def test_a_copy_is_read_without_its_sources_and_without_writing(tmp_path):
    write_scans(tmp_path / "scans", 1)
    encode(tmp_path / "scans", tmp_path)
    expected = cached(tmp_path)
    copy = shutil.move(tmp_path / "cache", tmp_path / "scans" / "cache")
    (tmp_path / "scans/scan_0.nii.gz").unlink()
    (copy / "entries/._scan_0.safetensors").write_bytes(b"a Mac's resource fork")
    for path in [*copy.rglob("*"), copy]:
        path.chmod(0o555)
    before = {path: path.stat().st_ctime_ns for path in [*copy.rglob("*"), copy]}
    assert_equal_images(cached(tmp_path / "scans"), expected)
    verify_cache(copy)
    assert {path: path.stat().st_ctime_ns for path in [*copy.rglob("*"), copy]} == before


DAMAGE = {
    "empty": lambda file: file.write_bytes(b""),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-4]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "bit in mu": lambda file: flip_bit(file, -10000),
    "bit in sigma": lambda file: flip_bit(file, -10),
    "bit in the affine": lambda file: flip_bit(file, file.read_bytes().index(b"35.0")),
    "dtype": lambda file: file.write_bytes(file.read_bytes().replace(b"F32", b"I32")),
    "of another cache": lambda file: shutil.copy(LatentCache(FIXTURE).files()[0], file),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_detected_and_repaired(kind, files, original, tmp_path):
    DAMAGE[kind](files[1])
    with pytest.raises(CacheError, match=files[1].name):
        cached(tmp_path)
    with pytest.raises(FailedInputsError) as failure:
        verify_cache(tmp_path / "cache")
    assert list(failure.value.report.failed) == [str(files[1])]
    assert encode(original / "scans", tmp_path) == ["unchanged", "encoded", "unchanged"]
    assert_equal_images(cached(tmp_path), cached(original))


@pytest.mark.parametrize(
    "damage",
    [Path.unlink, DAMAGE["truncated"], lambda file: flip_bit(file, file.read_bytes().index(b"float32"))],
    ids=["lost", "truncated", "bit"],
)
def test_the_settings_are_restored_from_the_entries(damage, files, original, tmp_path):
    damage(tmp_path / "cache/cache.json")
    with pytest.raises(FailedInputsError, match=r"cache\.json"):
        verify_cache(tmp_path / "cache")
    with pytest.raises(CacheError, match="was made with weights"):
        encode(original / "scans", tmp_path, seed=1)
    assert encode(original / "scans", tmp_path) == ["unchanged"] * 3


def test_another_programs_file_is_not_taken_for_damaged_settings(original, tmp_path):
    (file := tmp_path / "cache/cache.json").parent.mkdir()
    file.write_text('{"mine": 1}')
    with pytest.raises(CacheError, match="isn't that of a latent cache"):
        encode(original / "scans", tmp_path)
    assert file.read_text() == '{"mine": 1}'


def test_a_full_disk_stops_the_run_and_harms_nothing(files, original, tmp_path, monkeypatch):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_scans(tmp_path / "more", 9)[0].with_name("scan_0.nii.gz").unlink()
    for path in (tmp_path / "more").iterdir():
        path.rename(path.with_name(f"new_{path.name}"))
    weights(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(FailedInputsError) as failure:
        patch.setattr(Path, "write_bytes", write_half)
        encode(tmp_path / "more", tmp_path)
    first, *_, last = (reason for _, reason in sorted(failure.value.report.failed.items()))
    assert "No space left" in first
    assert "was not tried" in last
    assert sorted((tmp_path / "cache/entries").iterdir()) == files
    assert_equal_images(cached(tmp_path), cached(original))
    assert encode(tmp_path / "more", tmp_path) == ["encoded"] * 8


def test_several_writers_at_once(original, tmp_path):
    weights(tmp_path)
    inputs = [original / "scans", original / "scans", sorted((original / "scans").iterdir())[1:]]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda scans: encode(scans, tmp_path), inputs))
    assert_equal_images(cached(tmp_path), cached(original))
    assert len(list((tmp_path / "cache/entries").iterdir())) == 3


def test_of_two_first_writers_with_other_weights_one_is_refused(original, tmp_path):
    weights(tmp_path, 0), weights(tmp_path, 1)
    with ThreadPoolExecutor(2) as pool:
        errors = [f.exception() for f in [pool.submit(encode, original / "scans", tmp_path, s) for s in (0, 1)]]
    assert sorted(type(error).__name__ for error in errors) == ["CacheError", "NoneType"]
    assert len(verify_cache(tmp_path / "cache").done) == 3


def test_a_writer_outlives_a_sweep_of_its_unfinished_file(tmp_path, monkeypatch):
    swept = []

    def sweep(descriptor):
        for file in set((tmp_path / "cache/entries").glob(".*")) if not swept else ():
            swept.append(file.unlink())

    monkeypatch.setattr(os, "fsync", sweep)
    assert encode(write_scan(tmp_path / "a.nii"), tmp_path) == ["encoded"]
    assert len(swept) == len(cached(tmp_path)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("job", ["moved and changed", "replace"])
def test_the_cache_is_sound_between_any_two_steps_and_the_next_run_finishes(job, tmp_path, monkeypatch):
    """A kill leaves the folder as it is at that moment, so copy it before every change that the job makes to it."""
    write_scans(tmp_path / "old", 2)
    encode(tmp_path / "old", tmp_path, flips=["x"])
    scans = (tmp_path / "old").rename(tmp_path / "new")
    write_scan(scans / "scan_1.nii.gz", seed=7)
    options = {"flips": ["x"], "seed": 1, "replace": True} if job == "replace" else {"flips": ["x"]}
    weights(tmp_path, 1)

    moments, numbers = [], count()

    def copying(function):
        def call(*args, **kwargs):
            if os.path.exists(args[0]):
                moments.append(tmp_path / f"moment_{next(numbers)}")
                shutil.copytree(tmp_path / "cache", moments[-1] / "cache", copy_function=copy_if_there)
            return function(*args, **kwargs)

        return call

    def copy_if_there(source, target):
        if os.path.exists(source):
            shutil.copyfile(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying(os.replace))
        if sys.version_info < (3, 11):  # Its pathlib binds `os.replace` on import.
            patch.setattr(Path, "replace", copying(Path.replace))
        patch.setattr(Path, "unlink", copying(Path.unlink))
        encode(scans, tmp_path, **options)

    assert len(moments) > 8
    for moment in moments:
        verify_cache(moment / "cache")
        entries = LatentCache(moment / "cache").entries().values()
        assert len({(entry.scan.path.name, entry.flip) for entry in entries}) == len(entries)
        assert len({entry.content.sha256 for entry in entries if entry.scan.path.name == "scan_1.nii.gz"}) <= 1
        encode(scans, moment, **options)
        assert_equal_images(cached(moment), cached(tmp_path))
        assert not list(moment.rglob(".*"))


def start_encoding(folder):
    options = ["--modality=ct", "--weights", weights(folder), "--cache", folder / "cache"]
    return subprocess.Popen([sys.executable, "-m", "monai_ext", "encode", folder / "scans", *options])


@pytest.mark.slow
def test_two_processes_fill_one_cache(tmp_path):
    write_scans(tmp_path / "scans", 40)
    with start_encoding(tmp_path) as first, start_encoding(tmp_path) as second:
        assert first.wait() == second.wait() == 0
    assert len(list((tmp_path / "cache/entries").iterdir())) == 40
    encode(tmp_path / "scans", tmp_path / "alone")
    assert_equal_images(cached(tmp_path), cached(tmp_path / "alone"))


@pytest.mark.slow
def test_a_real_kill(tmp_path):
    write_scans(tmp_path / "scans", 60)
    with start_encoding(tmp_path) as process:
        while len(list(tmp_path.glob("cache/entries/scan*"))) < 3 and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    survivors = len(verify_cache(tmp_path / "cache").done)
    assert encode(tmp_path / "scans", tmp_path).count("unchanged") == survivors >= 3
    assert len(list((tmp_path / "cache/entries").iterdir())) == 60
