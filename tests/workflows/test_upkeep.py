import shutil

import pytest

from monai_ext.data import CacheError, LatentCache
from monai_ext.workflows import describe_cache, prune_cache
from tests.encoding import cached, encode
from tests.scans import flip_bit, write_json, write_scan, write_scans


def test_info(tmp_path):
    write_scans(tmp_path, 2)
    document = {"training": [{"image": "scan_0.nii.gz", "age": 3}], "validation": ["scan_1.nii.gz"]}
    encode(write_json(tmp_path / "list.json", document), tmp_path, flips=["x"])
    cache = LatentCache(tmp_path / "cache")
    rows = {line[:15].strip(): line[15:] for line in describe_cache(tmp_path / "cache").splitlines()}
    assert float(rows["scale factor"]) == pytest.approx(cache.scale_factor, rel=1e-5)
    assert (
        rows.items()
        >= {
            "entries": "4, of 2 scans",
            "weights": cache.settings.weights,
            "sections": "training (2), validation (2)",
            "shapes": "4×8×8×8 (4)",
            "fields": "age (2)",
        }.items()
    )
    cache.files()[0].write_bytes(b"")
    assert "damaged        1" in describe_cache(tmp_path / "cache")


def test_prune_removes_what_is_no_longer_valid_and_a_dry_run_nothing(tmp_path, caplog):
    scans = write_scans(tmp_path, 5)
    encode(write_json(tmp_path / "list.json", [scan.name for scan in scans]), tmp_path)
    encode(write_json(tmp_path / "list.json", [scan.name for scan in scans[1:]]), tmp_path)
    assert "no longer lists" in caplog.text
    files = LatentCache(tmp_path / "cache").files()
    scans[1].unlink()
    write_scan(scans[2], seed=9)
    flip_bit(files[3], -1)
    scans[4].touch()
    (partial := files[0].with_name(".partial-0")).touch()

    reasons = prune_cache(tmp_path / "cache", dry_run=True)
    assert reasons == {
        files[0]: f"{scans[0]} is no longer in {tmp_path / 'list.json'}",
        files[1]: f"{scans[1]} is gone",
        files[2]: f"{scans[2]} has changed",
        files[3]: "it is damaged",
        partial: "it is unfinished",
    }
    assert all(file.exists() for file in reasons)
    assert prune_cache(tmp_path / "cache") == reasons
    assert list(partial.parent.iterdir()) == files[4:]


@pytest.mark.parametrize("mount_point", [False, True])
def test_a_cache_far_from_its_sources_is_pruned_only_by_force(mount_point, tmp_path):
    encode(write_scans(tmp_path / "scans", 1), tmp_path)
    shutil.rmtree(tmp_path / "scans")
    if mount_point:
        (tmp_path / "scans").mkdir()
    with pytest.raises(CacheError, match="--force"):
        prune_cache(tmp_path / "cache")
    assert len(cached(tmp_path)) == 1
    prune_cache(tmp_path / "cache", force=True)
    assert len(LatentCache(tmp_path / "cache")) == 0
