"""Ways to disguise a copy of a volume. Each takes a random generator, and goes as far as `score` promises to follow."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation


def _mapped(volume, matrix):
    centre = (np.array(volume.shape) - 1) / 2
    return ndimage.affine_transform(volume, matrix, centre - matrix @ centre, order=1, cval=volume.min())


def _direction(random):
    vector = random.normal(size=3)
    return vector / np.linalg.norm(vector)


def shifted(volume, random):
    return ndimage.shift(volume, random.choice([-0.1, 0.1], 3) * volume.shape, order=1, cval=volume.min())


def turned(volume, random):
    return _mapped(volume, Rotation.from_rotvec(8 * _direction(random), degrees=True).as_matrix())


def zoomed(volume, random):
    return _mapped(volume, np.eye(3) / random.choice([0.9, 1.1]))


def cropped(volume, random):
    cuts = [round(length / 10) for length in volume.shape]
    return volume[tuple(slice(cut, None) if random.integers(2) else slice(-cut) for cut in cuts)]


def flipped(volume, random):
    return np.flip(volume, random.choice(3, random.integers(1, 4), replace=False).tolist())


def shaded(volume, random):
    ramp = np.tensordot(
        _direction(random), np.meshgrid(*(np.linspace(-1, 1, n) for n in volume.shape), indexing="ij"), 1
    )
    return volume.min() + (volume - volume.min()) * (1 + 0.3 * ramp / np.abs(ramp).max())


def noisy(volume, random):
    return volume + random.normal(0, 0.25 * volume.std(), volume.shape)


def blurred(volume, random):
    return ndimage.gaussian_filter(volume, 1.5)


def windowed(volume, random):
    """A CT in the soft-tissue window, and an MR without its darkest and its brightest fifth."""
    return volume.clip(*((-160, 240) if volume.min() < 0 else np.quantile(volume, [0.2, 0.8])))


def coarser(volume, random):
    small = ndimage.zoom(ndimage.uniform_filter(volume, 4), 0.25, order=1, grid_mode=True, mode="nearest")
    return ndimage.zoom(small, np.divide(volume.shape, small.shape), order=1, grid_mode=True, mode="nearest")


def moved_in_every_way(volume, random):
    return flipped(shifted(turned(zoomed(shaded(volume, random), random), random), random), random)


CHANGES = [shifted, turned, zoomed, cropped, flipped, shaded, noisy, blurred, windowed, coarser, moved_in_every_way]
