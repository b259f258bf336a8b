"""Reproducible draws from a latent's distribution."""

from __future__ import annotations

import hashlib
import os

import torch


def noise_seed(sample: bool, seed: int, name: str) -> int | None:
    """
    Return the seed for the scan of this name, or None if nothing is to be drawn.

    It depends on nothing else, so a scan gets the same noise in every command, in any order and on any rank.
    """
    text = os.fsencode(f"{seed}:{name}")
    return int.from_bytes(hashlib.sha256(text).digest()[:7], "big") if sample else None


def draw_latent(mu: torch.Tensor, sigma: torch.Tensor, seed: int | None) -> torch.Tensor:
    """Return μ + σ·ε, or μ itself without a seed. The caller's random state is left alone."""
    if seed is None:
        return mu
    return mu.addcmul(sigma, torch.randn(mu.shape, generator=torch.Generator().manual_seed(seed)))
