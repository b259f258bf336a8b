"""The latent cache. The autoencoder is a tiny one, so that what the cache itself costs has nowhere to hide."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from monai.transforms import LoadImage

from benchmarks.harness import Row, Work, measure, measure_here, measure_in_turns
from monai_ext.data import LatentCache, LatentDataset, Preprocessing
from monai_ext.data.cache.store import WritableCache
from monai_ext.data.io.nifti import write_nifti
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.workflows import Runtime, encode, export_cache


def run(device: str) -> Iterator[Row]:
    for part in (_overlap, _memory, _second_encode, _reading):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            torch.manual_seed(0)
            vae = AutoencoderKlMaisi(3, 1, 1, (1, 1, 1), (4, 4, 4), (False,) * 3, 4, norm_num_groups=2)
            vae.save_pretrained(folder / "weights")
            yield from part(folder, device)


def _scans(folder: Path, count: int, shape: tuple[int, int, int]) -> list[Path]:
    paths = [folder / "scans" / f"{index}.nii.gz" for index in range(count)]
    for index, path in enumerate(paths):
        write_nifti(path, np.random.default_rng(index).integers(-1000, 1000, shape, np.int16), np.eye(4))
    return paths


def _encode(folder: Path, scans: list[Path], device: str, cache: str = "cache", spacing: float | None = None) -> None:
    preprocessing, runtime = Preprocessing(spacing), Runtime(device=device)
    encode(scans, folder / "weights", folder / cache, modality="ct", preprocessing=preprocessing, runtime=runtime)


def _overlap(folder: Path, device: str) -> Iterator[Row]:
    scans = _scans(folder, 8, (256, 256, 128))
    setups = (partial(_in_calls, folder, scans, device, calls) for calls in (1, len(scans)))
    ours, peer = measure_in_turns(*setups, rounds=3)
    yield Row("encode 8 scans, beside one call for each", "time", ours.seconds, peer.seconds, "s", at_most=0.8)


def _in_calls(folder: Path, scans: list[Path], device: str, calls: int) -> Work:
    """A call with one scan has nothing to overlap. The network leaves a core free, as it does on a GPU."""
    torch.set_num_threads(1)
    _encode(folder, scans[:1], device, f"warm_{calls}", spacing=4)

    def work() -> None:
        for call in range(calls):
            _encode(folder, scans[call::calls], device, spacing=4)
        shutil.rmtree(folder / "cache")

    return work


def _memory(folder: Path, device: str) -> Iterator[Row]:
    scans = _scans(folder, 100, (64, 64, 64))
    many, few = (measure(_encoding, folder, scans[:count], device).peak / 1e6 for count in (100, 10))
    yield Row("encode 100 scans, beside 10", "peak", many, few, "MB", at_most=1.15)


def _encoding(folder: Path, scans: list[Path], device: str) -> Work:
    _encode(folder, scans[:1], device, f"warm_{len(scans)}", spacing=2)
    return partial(_encode, folder, scans, device, f"cache_{len(scans)}")


def _second_encode(folder: Path, device: str) -> Iterator[Row]:
    work = _encoding(folder, _scans(folder, 1000, (32, 32, 32)), device)
    first, second = measure_here(work).seconds, measure_here(work).seconds
    yield Row("encode 1,000 unchanged scans, beside the first time", "time", second, first, "s", at_most=0.05)

    small = LatentCache(folder / "cache_1000")
    large = WritableCache.claim(folder / "cache_10000", small.settings)
    for file in small.files():
        entry, mu, sigma = small.read(file)
        for copy in range(10):
            path = entry.scan.path.with_name(f"{copy}_{entry.scan.path.name}")
            large.write(replace(entry, scan=replace(entry.scan, path=path)), mu, sigma)
    many, few = measure_in_turns(*(partial(_opening, cache.folder) for cache in (large, small)), rounds=7)
    yield Row("open 10,000 entries, beside 1,000", "time", many.seconds, few.seconds, "s", at_most=12)


def _opening(cache_dir: Path) -> Work:
    return lambda: LatentDataset(cache_dir)[0]


def _reading(folder: Path, device: str) -> Iterator[Row]:
    _encode(folder, _scans(folder, 1, (256, 256, 128)), device)
    export_cache(folder / "cache", folder / "emb")
    means, samples = (LatentDataset(folder / "cache", sample=sample) for sample in (False, True))
    load = LoadImage(ensure_channel_first=True)
    reads = (lambda: means[0], lambda: samples[0], lambda: load(folder / "emb/0_emb.nii.gz"))
    # In turns, since one disturbance can outlast all the reads of a turn.
    turns = [[measure_here(read, repeats=20).seconds * 1e3 for read in reads] for _ in range(10)]
    mean, sample, peer = np.min(turns, axis=0)
    yield Row("read a 4×64×64×32 latent, beside `LoadImage`", "time", mean, peer, "ms", at_least=3)
    yield Row("the same, and draw fresh noise", "time", sample, peer, "ms", at_least=3)
