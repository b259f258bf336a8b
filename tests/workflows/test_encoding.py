"""What makes an entry valid, and what a second `encode` redoes."""

import builtins
import cProfile
import io
import logging
import os
import pstats
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.transforms import GaussianSmooth

from monai_ext import workflows
from monai_ext.data import CacheError, LatentCache, LatentDataset, Preprocessing
from monai_ext.data.cache import moves, update
from monai_ext.data.cache.store import WritableCache
from monai_ext.data.io.discovery import find_scans
from monai_ext.data.io.files import Content
from monai_ext.workflows import FailedInputsError, Runtime, prune_cache
from tests.encoding import assert_equal_images, cached, encode, saved_autoencoder, weights
from tests.scans import ct_image, voxels, write_json, write_scan, write_scans


@pytest.fixture
def scans(tmp_path, caplog):
    """A folder of three scans, which are in the cache."""
    caplog.set_level(logging.INFO, "monai_ext")
    write_scans(tmp_path / "scans")
    assert encode(tmp_path / "scans", tmp_path) == ["encoded"] * 3
    return tmp_path / "scans"


def assert_latents(folder, *arrays):
    """The cache holds what MONAI's network makes of these scans, and nothing else."""
    images = torch.stack([torch.from_numpy(ct_image(array)) for array in arrays])
    with torch.no_grad():
        expected = saved_autoencoder(folder).encode(images)
    cache = LatentDataset(folder / "cache").cache
    latents = [cache.read(file)[1:] for file in cache.entries()]
    for ours, theirs in zip(zip(*latents, strict=True), expected, strict=True):
        torch.testing.assert_close(torch.stack(ours), theirs, rtol=0, atol=1e-4 * theirs.abs().max())


def seeds(*numbers):
    return [voxels(seed=number) for number in numbers]


def test_an_entry_is_one_file_with_the_unscaled_mu_and_sigma(scans, tmp_path):
    assert_latents(tmp_path, *seeds(0, 1, 2))
    assert len([file for file in (tmp_path / "cache").rglob("*") if file.is_file()]) == 3 + 1


def test_unchanged_scans_are_not_opened_and_nothing_is_written(scans, tmp_path, monkeypatch):
    before = {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").rglob("*")}
    opened = []
    for module in (io, builtins, Path):
        monkeypatch.setattr(
            module, "open", lambda file, *a, _open=open, **k: opened.append(file) or _open(file, *a, **k)
        )
    assert encode(scans, tmp_path) == ["unchanged"] * 3
    assert opened
    assert not [file for file in opened if ".nii" in str(file)]
    assert {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").rglob("*")} == before


def test_exactly_what_changed_is_redone_with_the_reason(scans, tmp_path, caplog):
    write_scan(scans / "scan_1.nii.gz", seed=7)
    (scans / "scan_2.nii.gz").touch()
    write_scan(scans / "scan_3.nii.gz", seed=3)
    assert encode(scans, tmp_path) == ["unchanged", "encoded", "unchanged", "encoded"]
    assert "scan_1.nii.gz again: its content changed" in caplog.text
    assert_latents(tmp_path, *seeds(0, 7, 2, 3))


def test_a_change_that_keeps_size_and_modification_time_is_seen(tmp_path):
    path = write_scan(tmp_path / "a.nii")
    encode(path, tmp_path)
    stat = path.stat()
    os.utime(write_scan(path, seed=1), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert encode(path, tmp_path) == ["encoded"]
    assert_latents(tmp_path, *seeds(1))


def test_a_scan_that_changes_while_it_is_read_is_not_stored(tmp_path):
    class Racing(Preprocessing):
        def __call__(self, scan):
            write_scan(scan.path, voxels((9, 9, 9)))
            return super().__call__(scan)

    with pytest.raises(FailedInputsError) as failure:
        encode(write_scan(tmp_path / "a.nii"), tmp_path, preprocessing=Racing())
    assert "changed while it was being read" in failure.value.report.failed[str(tmp_path / "a.nii")]


def test_a_scan_that_went_bad_leaves_no_stale_entry_but_a_missing_one_stays(scans, tmp_path):
    paths = sorted(scans.iterdir())
    paths[0].write_bytes(b"")
    paths[1].unlink()
    with pytest.raises(FailedInputsError, match="2 of 3"):
        encode(paths, tmp_path)
    assert_latents(tmp_path, *seeds(1, 2))


def test_how_the_network_runs_does_not_matter(scans, tmp_path):
    shutil.copytree(weights(tmp_path), tmp_path / "weights_9")
    assert encode(scans, tmp_path, seed=9, runtime=Runtime(num_splits=2, max_memory="1GB")) == ["unchanged"] * 3


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        (lambda: {"seed": 1}, r"weights \w{12}, not \w{12}"),
        (lambda: {"preprocessing": Preprocessing(spacing=2)}, r"spacing None, not \[2.0, 2.0, 2.0\]"),
        (lambda: {"preprocessing": Preprocessing(grid="maisi")}, "grid pad, not maisi"),
        (lambda: {"preprocessing": Preprocessing(transform=GaussianSmooth())}, "transform .*GaussianSmooth"),
        (lambda: {"preprocessing": Preprocessing(pad_to=8)}, "pad_to 32, not 8"),
        (lambda: {"preprocessing": Preprocessing(intensity_range=(0, 9))}, r"intensity_range None, not \[0.0, 9.0\]"),
        (lambda: {"runtime": Runtime(window="maisi")}, r"window None, not \[320, 320, 160\]"),
        (lambda: {"runtime": Runtime(precision="bfloat16")}, "precision float32, not bfloat16"),
    ],
)
def test_other_settings_are_refused_with_the_difference(options, difference, scans, tmp_path):
    with pytest.raises(CacheError, match=f"{difference}.*--replace"):
        encode(scans, tmp_path, **options())
    assert_latents(tmp_path, *seeds(0, 1, 2))


def test_replacing_leaves_only_the_new_latents(scans, tmp_path):
    assert encode(scans, tmp_path, replace=True) == ["unchanged"] * 3
    for options in ({"replace": "false"}, {"replace": True, "runtime": Runtime(max_memory=1000)}):
        with pytest.raises(ValueError, match=r"True or False|too small"):
            encode(scans, tmp_path, seed=1, **options)
    reader = LatentDataset(tmp_path / "cache")
    assert encode(scans / "scan_0.nii.gz", tmp_path, seed=1, replace=True) == ["encoded"]
    encode(scans / "scan_0.nii.gz", tmp_path / "fresh", seed=1)
    assert_equal_images(cached(tmp_path), cached(tmp_path / "fresh"))
    with pytest.raises(CacheError, match="made with weights"):
        reader[0]


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_project_moves_without_encoding_and_a_changed_scan_is_not_listed_twice(relocate, tmp_path):
    old, new = tmp_path / "old", tmp_path / "far/new"
    write_scans(old / "scans")
    encode(old / "scans", old)
    ids = [item["id"] for item in cached(old)]
    relocate(old, new)
    write_scan(new / "scans/scan_1.nii.gz", seed=7)
    assert encode(new / "scans", new) == ["updated", "encoded", "updated"]
    assert_latents(new, *seeds(0, 7, 2))
    assert [(item["id"], item["source"]) for item in cached(new)] == [(id, str(new / "scans" / id)) for id in ids]


def test_a_renamed_scan_keeps_its_entry_and_its_old_name_is_free(scans, tmp_path):
    (scans / "scan_0.nii.gz").rename(scans / "scan_9.nii.gz")
    assert encode(scans, tmp_path) == ["unchanged", "unchanged", "updated"]
    write_scan(scans / "scan_0.nii.gz", seed=5)
    encode(scans, tmp_path)
    assert_latents(tmp_path, *seeds(5, 1, 2, 0))


def test_entries_that_are_left_alone_are_mentioned(scans, tmp_path, caplog):
    (scans / "scan_0.nii.gz").unlink()
    assert encode(write_scan(scans / "scan_0.nii"), tmp_path) == ["encoded"]
    assert f"1 scans whose files are gone, such as {scans / 'scan_0.nii.gz'}" in caplog.text
    assert "also holds 2 scans" in caplog.text


@pytest.mark.parametrize("together", [True, False])
def test_scans_of_one_name_in_different_folders_stay_distinct(together, tmp_path):
    for seed, site in enumerate("ab"):
        write_scan(tmp_path / f"sites/{site}/scan.nii", seed=seed)
        if not together:
            encode(tmp_path / "sites" / site, tmp_path)
            shutil.rmtree(tmp_path / "sites" / site)
    if together:
        encode(tmp_path / "sites", tmp_path)
    assert [item["id"] for item in cached(tmp_path)] == ["a/scan.nii", "b/scan.nii"]
    assert_latents(tmp_path, *seeds(0, 1))


def test_one_twin_is_a_scan_of_its_own_but_a_folder_of_twins_is_a_copy(scans, tmp_path):
    assert encode(shutil.copytree(scans, tmp_path / "copy"), tmp_path) == ["updated"] * 3
    assert encode(write_scan(tmp_path / "other/scan_0.nii.gz"), tmp_path) == ["encoded"]
    assert_latents(tmp_path, *seeds(0, 1, 2, 0))


def test_edited_datalist_fields_are_updated_without_encoding(scans, tmp_path, caplog):
    def listed(section, **fields):
        return write_json(tmp_path / "list.json", {section: [{"image": "scans/scan_0.nii.gz", **fields}]})

    assert encode(listed("training", caption="old", age=3), tmp_path) == ["updated"]
    assert encode(listed("validation", caption="new", modality="ct_contrast"), tmp_path) == ["updated"]
    assert "new fields and modality and sections" in caplog.text
    assert encode(scans / "scan_0.nii.gz", tmp_path, modality="ct_contrast") == ["unchanged"]
    (item,) = LatentDataset(tmp_path / "cache", section="validation")
    assert (item["caption"], item["modality"], "age" in item) == ("new", "ct_contrast", False)
    assert_latents(tmp_path, *seeds(0, 1, 2))

    assert encode(listed("validation", modality="mr"), tmp_path) == ["encoded"]
    assert "its modality changed from ct_contrast to mri" in caplog.text


def test_flips_are_views_that_follow_their_scan(tmp_path):
    path = write_scan(tmp_path / "a.nii")
    encode(path, tmp_path)
    assert encode(path, tmp_path, flips=["x", "yz"]) == ["encoded"]
    assert [item["id"] for item in cached(tmp_path)] == ["a.nii", "a.nii:flip-x", "a.nii:flip-yz"]
    array = voxels(seed=1)
    assert encode(write_scan(path, array), tmp_path) == ["encoded"]
    assert_latents(tmp_path, array, array[::-1], array[:, ::-1, ::-1])


def test_a_latent_that_is_not_finite_is_never_stored(tmp_path):
    vae = saved_autoencoder(tmp_path, ours=True)
    vae.quant_conv_mu.conv.weight.data.fill_(3e38)
    vae.save_pretrained(tmp_path / "weights_1")
    with pytest.raises(FailedInputsError) as failure:
        encode(write_scan(tmp_path / "a.nii"), tmp_path, seed=1)
    assert "NaN or infinite" in failure.value.report.failed[str(tmp_path / "a.nii")]
    assert not list(Path(tmp_path, "cache").rglob("*.safetensors"))


def test_a_bad_entry_of_a_datalist_fails_alone(tmp_path):
    good, unknown, missing = write_scans(tmp_path)
    entries = [{"image": good.name, "modality": "Ct"}, {"image": unknown.name, "modality": "spect"}, missing.name]
    with pytest.raises(FailedInputsError) as failure:
        encode(write_json(tmp_path / "list.json", entries), tmp_path, modality=None)
    assert "'spect' is unknown" in failure.value.report.failed[str(unknown)]
    assert "modality is missing" in failure.value.report.failed[str(missing)]
    assert_latents(tmp_path, *seeds(0))


def test_an_autoencoder_for_masks_is_refused(tmp_path):
    weights(tmp_path, in_channels=8)
    with pytest.raises(ValueError, match="from 8 to 1 channels"):
        encode(write_scan(tmp_path / "a.nii"), tmp_path)
    assert not (tmp_path / "cache").exists()


def test_replacing_discards_nothing_until_a_new_latent_is_ready(scans, tmp_path):
    (scans / "scan_1.nii.gz").write_bytes(b"")
    with pytest.raises(FailedInputsError, match="2 of 2"):
        encode([scans / "typo.nii.gz", scans / "scan_1.nii.gz"], tmp_path, seed=1, replace=True)
    assert_latents(tmp_path, *seeds(0, 1, 2))


def test_auto_keeps_the_precision_of_a_cache_unless_that_is_replaced(tmp_path):
    first, second = write_scans(tmp_path, 2)
    encode(first, tmp_path, runtime=Runtime(precision="bfloat16"))
    auto = Runtime(precision="auto", device="cpu")
    assert encode([first, second], tmp_path, runtime=auto, replace=True) == ["unchanged", "encoded"]
    encode([first, second], tmp_path / "twin", runtime=Runtime(precision="bfloat16", device="cpu"))
    assert_equal_images(cached(tmp_path)[1:], cached(tmp_path / "twin")[1:])
    encode(first, tmp_path, seed=1, runtime=auto, replace=True)
    assert LatentCache(tmp_path / "cache").settings.precision == auto.precision == "float32"


def test_an_overflow_is_not_stored_and_its_cure_works(tmp_path):
    vae = saved_autoencoder(tmp_path, ours=True)
    vae.quant_conv_mu.conv.bias.data.fill_(1e5)
    vae.save_pretrained(tmp_path / "weights_1")
    path = write_scan(tmp_path / "a.nii", voxels((8, 8, 8)))
    options = {"seed": 1, "preprocessing": Preprocessing(pad_to=8)}
    with pytest.raises(FailedInputsError) as failure:
        encode(path, tmp_path, runtime=Runtime(precision="float16"), **options)
    assert "overflowed in float16" in failure.value.report.failed[str(path)]
    assert len(LatentCache(tmp_path / "cache")) == 0
    assert encode(path, tmp_path, runtime=Runtime(precision="float32"), **options) == ["encoded"]


def test_a_first_run_that_fails_leaves_the_settings_open(tmp_path):
    path, coarse = write_scan(tmp_path / "a.nii"), Preprocessing(spacing=3)
    with pytest.raises(FailedInputsError):
        encode(path, tmp_path, preprocessing=Preprocessing(spacing=0.01, max_voxels=10**6))
    assert encode(path, tmp_path, preprocessing=coarse) == ["encoded"]
    encode(path, tmp_path / "fresh", preprocessing=coarse)
    assert_equal_images(cached(tmp_path), cached(tmp_path / "fresh"))


def test_folders_that_swap_names_are_noticed_although_sizes_and_times_agree(tmp_path, monkeypatch):
    def without_times(path, stat=Path.stat, **options):
        return os.stat_result((*stat(path, **options)[:7], 0, 0, 0), {"st_mtime_ns": 0, "st_ctime_ns": 0})

    monkeypatch.setattr(Path, "stat", without_times)
    a, b = (write_scan(tmp_path / "scans" / name / "ct.nii", seed=seed).parent for seed, name in enumerate("ab"))
    encode(tmp_path / "scans", tmp_path)
    a.rename(tmp_path / "aside"), b.rename(a), (tmp_path / "aside").rename(b)
    encode(tmp_path / "scans", tmp_path)
    assert_latents(tmp_path, *seeds(1, 0))


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(Preprocessing, "__call__", MemoryError()), (Content, "of", OSError(5, "I/O")), (Runtime, "encode", KeyError())],
)
def test_a_changed_scan_that_fails_in_any_way_is_not_served(owner, name, error, scans, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    write_scan(scans / "scan_1.nii.gz", seed=7)
    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(FailedInputsError):
        encode(scans, tmp_path)
    assert_latents(tmp_path, *seeds(0, 2))


def as_released(folder):
    """Make a cache's entries look as the first release wrote them."""
    cache = WritableCache(folder / "cache")
    for entry, mu, sigma in map(cache.read, cache.files()):
        content = replace(entry.content, stamp=update._stamp_of_format_1(entry.scan.path))
        cache.write(replace(entry, content=content, geometry=replace(entry.geometry, reader_version=1)), mu, sigma)
    return cache


def test_old_entries_outlive_a_failure_to_hash_their_unchanged_scans(scans, tmp_path, monkeypatch):
    as_released(tmp_path)
    monkeypatch.setattr(Content, "of", lambda *_: open(tmp_path))  # noqa: SIM115
    with pytest.raises(FailedInputsError, match="3 of 3"):
        encode(scans, tmp_path)
    assert_latents(tmp_path, *seeds(0, 1, 2))


def test_only_the_old_entries_of_misread_files_are_encoded_again(tmp_path, caplog):
    pytest.importorskip("SimpleITK")
    caplog.set_level(logging.INFO, "monai_ext")
    (scans := tmp_path / "scans").mkdir()
    for name, unit in (("a", "mm"), ("b", "um")):
        header = (
            "NRRD0004\ntype: short\ndimension: 3\nspace: RAS\nsizes: 20 17 9\nendian: little\nencoding: raw\n"
            f'space directions: (1,0,0) (0,1,0) (0,0,1)\nspace units: "{unit}" "{unit}" "{unit}"\n\n'
        )
        (scans / f"{name}.nrrd").write_bytes(header.encode() + voxels().tobytes("F"))
    encode(scans, tmp_path)
    cache = as_released(tmp_path)
    (right, _, _), (wrong, mu, sigma) = map(cache.read, cache.files())
    cache.write(replace(wrong, geometry=right.geometry), mu, sigma)  # Microns were taken for millimetres.

    assert list(prune_cache(cache.folder, dry_run=True)) == cache.files()[1:]
    assert encode(scans, tmp_path) == ["unchanged", "encoded"]
    assert "b.nrrd again: an earlier release misread it" in caplog.text
    assert [item["spacing"][0] for item in cached(tmp_path)] == pytest.approx([1, 0.001])
    assert all(entry.geometry.reader_version > 1 for entry in cache.entries().values())


MR = np.where(voxels() > 0, voxels(), 0)
ONE_NEGATIVE = np.where(voxels() == voxels().min(), -32768, MR).astype(np.int16)


@pytest.mark.parametrize(
    ("array", "modality", "options", "outcome"),
    [
        (MR, "mr", {}, "unchanged"),
        (voxels(), "mr", {}, "unchanged"),
        (ONE_NEGATIVE, "mr", {}, "encoded"),
        (ONE_NEGATIVE, "mr", {"intensity_range": (-32768, 0)}, "unchanged"),
        (voxels(), "ct", {"spacing": 1}, "unchanged"),
        (voxels(), "ct", {"spacing": 2}, "encoded"),
    ],
)
def test_only_the_old_latents_that_a_rule_changes_are_made_again(array, modality, options, outcome, tmp_path):
    path = write_scan(tmp_path / "a.nii", array)
    run = partial(encode, path, tmp_path, modality=modality, preprocessing=Preprocessing(**options))
    run()
    cache = WritableCache(tmp_path / "cache")
    entry, mu, sigma = cache.read(cache.files()[0])
    window = [float(array.min()), entry.geometry.window[1]] if modality == "mr" else entry.geometry.window
    cache.write(replace(entry, geometry=replace(entry.geometry, window=window, reader_version=2)), mu, sigma)
    assert run() == [outcome]
    assert cache.header(cache.files()[0]) == entry


def test_a_cached_cbct_that_is_listed_as_ct_must_be_in_hounsfield_units(tmp_path):
    path = write_scan(tmp_path / "a.nii", MR)
    assert encode(path, tmp_path, modality="cbct") == ["encoded"]
    with pytest.raises(FailedInputsError) as failure:
        encode(path, tmp_path)
    assert "aren't Hounsfield units" in failure.value.report.failed[str(path)]


def test_old_entries_of_what_is_now_passed_over_or_refused_are_removed(scans, tmp_path, caplog):
    cache = WritableCache(tmp_path / "cache")
    for file, array in zip(cache.files(), (voxels() % 3, MR), strict=False):
        entry, mu, sigma = cache.read(file)
        content = Content.of(write_scan(entry.scan.path, array))
        cache.write(replace(entry, content=content, geometry=replace(entry.geometry, reader_version=2)), mu, sigma)
    with pytest.raises(FailedInputsError) as failure:
        encode(scans, tmp_path)
    assert str(failure.value.report) == "1 passed over, 1 unchanged, 1 failed"
    assert "scan_0.nii.gz is a label map" in caplog.text
    assert_latents(tmp_path, *seeds(2))


def test_a_copy_that_differs_is_refused_until_it_is_clear_whether_it_replaces_the_folder(scans, tmp_path):
    copy = shutil.copytree(scans, tmp_path / "copy")
    write_scan(copy / "scan_1.nii.gz", seed=7)
    with pytest.raises(CacheError, match=r"copy looks like a copy of.*scan_1\.nii\.gz differs.*give both"):
        encode(copy, tmp_path)
    assert_latents(tmp_path, *seeds(0, 1, 2))
    scans.rename(tmp_path / "old")
    assert encode(copy, tmp_path) == ["updated", "encoded", "updated"]
    assert_latents(tmp_path, *seeds(0, 7, 2))


def test_matching_moved_folders_takes_work_in_proportion_to_their_number(tmp_path):
    def calls(count):
        project = tmp_path / str(count)
        for number in range(count):
            write_scan(project / f"old/p{number}/ct.nii", voxels((4, 4, 4), number))
        encode(project / "old", project, preprocessing=Preprocessing(pad_to=8))
        scans = find_scans((project / "old").rename(project / "new"))
        with cProfile.Profile() as profile:
            assert not moves.follow_moves(WritableCache(project / "cache"), scans)
        return pstats.Stats(profile).total_calls

    assert calls(40) < 4.4 * calls(10)


def test_a_renamed_scan_takes_its_own_entry_and_not_that_of_an_identical_scan(tmp_path):
    first, second = (write_scan(tmp_path / name) for name in ("a.nii", "b.nii"))
    encode([first, second], tmp_path)
    assert encode(second.rename(tmp_path / "c.nii"), tmp_path) == ["updated"]
    assert [item["id"] for item in cached(tmp_path)] == ["a.nii", "c.nii"]


def test_a_refusal_of_other_weights_points_to_those_that_a_training_kept(tmp_path):
    scan = write_scan(tmp_path / "a.nii")
    encode(scan, tmp_path)
    weights(tmp_path).rename(tmp_path / "autoencoder_step400")
    trained_further = weights(tmp_path, seed=1).rename(tmp_path / "autoencoder")
    with pytest.raises(CacheError, match=r"made with weights.*kept in .*autoencoder_step400"):
        workflows.encode(scan, trained_further, tmp_path / "cache", modality="ct")
