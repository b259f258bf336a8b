"""A tiny autoencoder, and shorthand for filling and reading a cache with it. All of it lives in one folder."""

import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi as MonaiAutoencoder

from monai_ext import workflows
from monai_ext.data import LatentDataset
from monai_ext.networks import AutoencoderKlMaisi

CONFIG = {
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 1,
    "num_res_blocks": [1, 1, 1],
    "num_channels": [4, 4, 4],
    "attention_levels": [False, False, False],
    "latent_channels": 4,
    "norm_num_groups": 2,
}


def weights(folder, seed=0, **config):
    path = folder / f"weights_{seed}"
    if not path.exists():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            AutoencoderKlMaisi(**CONFIG | config).save_pretrained(path)
    return path


def saved_autoencoder(folder, ours=False):
    """The network with `weights`: MONAI's class, as the reference, unless ours is asked for."""
    vae = AutoencoderKlMaisi.from_pretrained(weights(folder))
    if ours:
        return vae
    reference = MonaiAutoencoder(**CONFIG, num_splits=1, save_mem=False, norm_float16=False)
    reference.load_state_dict(vae.state_dict())
    return reference.eval()


def encode(inputs, folder, seed=0, modality="ct", **options):
    """Encode into ``folder/cache``. Returns what was done for each scan, in the order of their paths."""
    report = workflows.encode(inputs, weights(folder, seed), folder / "cache", modality=modality, **options)
    return [report.done[path] for path in sorted(report.done)]


def cached(folder):
    """The items of ``folder/cache``, with μ as their image."""
    return list(LatentDataset(folder / "cache", sample=False, scale=False))


def assert_equal_images(items, others):
    for item, other in zip(items, others, strict=True):
        torch.testing.assert_close(item["image"], other["image"], rtol=0, atol=1e-4 * other["image"].abs().max())
