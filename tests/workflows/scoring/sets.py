"""Sets of scans to score, and features that need no download."""

import nibabel as nib
import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch.nn.functional import avg_pool2d

from monai_ext.workflows import score
from tests.scans import write_scan


def sharpness(images):
    """The brightness of each slice, and the strength of its edges at three scales."""
    small = avg_pool2d(images[:, 0, ::4, ::4], 2)
    edges = [(small[:, step:] - small[:, :-step]).abs().mean(dim=(1, 2)) for step in (1, 2, 4)]
    return torch.stack([small.mean(dim=(1, 2)), *(20 * edge for edge in edges)], dim=1)


def texture(seed, shape=(24, 24, 24)):
    """A CT full of tissue with structures of two sizes."""
    fields = [gaussian_filter(np.random.default_rng([seed, width]).normal(size=shape), width) for width in (1, 2)]
    return sum(150 * field / field.std() for field in fields).astype(np.float32)


def write_set(folder, arrays, affine=None):
    affine = np.eye(4) if affine is None else affine
    return [write_scan(folder / f"{index:02d}.nii", array, affine) for index, array in enumerate(arrays)]


def run(folder, samples="synth", real="real", **options):
    options = {"modality": "ct", "features": sharpness, "slices": 4, "segmenter_steps": 0, **options}
    return score(folder / samples, folder / real, folder / "report", **options)


def real_cubes(real_data, name, size=32):
    """The cubes of a real CT that don't overlap and aren't mostly air."""
    volume = nib.as_closest_canonical(nib.load(real_data / f"volumes/ct/{name}.nii.gz")).get_fdata(dtype=np.float32)
    cubes = np.lib.stride_tricks.sliding_window_view(volume, [size] * 3)[::size, ::size, ::size]
    return [cube for cube in cubes.reshape(-1, size, size, size) if (cube > -800).mean() > 0.5]
