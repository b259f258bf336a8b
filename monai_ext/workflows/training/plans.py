"""Planning a training from the sizes of its data and from the device. A resumed run keeps the plan that it had."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from monai_ext.data.record import as_recorded, preprocessing_record
from monai_ext.data.scan import Scan
from monai_ext.data.transforms.preprocessing import Preprocessing
from monai_ext.networks.weights.folder import DATA_KEY, read_config
from monai_ext.networks.weights.runs import find_model
from monai_ext.runtime.runtime import Runtime
from monai_ext.settings.shared import Location
from monai_ext.training.checkpoints import checkpoint_path, read_checkpoint
from monai_ext.training.muon import Muon

logger = logging.getLogger(__name__)

DOWNSAMPLING = {True: 2, False: 4}  # of the autoencoder of `small`, and of NVIDIA's
_PATCH = 64  # of NVIDIA's recipe
# With small networks on a CPU: the voxels of a usual scan, and the latent voxels of a batch and of a whole training.
_SCAN_VOXELS = 80**3
_BATCH_VOXELS = 45_000
_TRAINING_VOXELS = 112_000_000
_GPU_FACTOR = 8
# NVIDIA's networks get a batch of up to a quarter of a GPU's memory, at so many bytes for each voxel of their input.
_BYTES_PER_VOXEL = {"autoencoder": 8_000, "diffusion": 20_000}
_LARGEST_BATCH = 8
_LEAST_BATCHES = 8  # in an epoch
_ATTENDING_VOXELS = 500  # A level is added until the deepest has no more than these.


@dataclass(frozen=True)
class Plan:
    """
    What a config takes for the keys that the user leaves to it. All but the batch are for the overlay `small`.

    Its defaults are the recipe for what isn't planned: weights to fine-tune, a ControlNet, and a run without a plan.
    """

    batch_size: int = 2
    max_steps: int = 400
    learning_rate: float = 1e-3
    ema_decay: float | None = None
    patch_size: Any = 32
    autoencoder: str = "small_autoencoder"
    denoiser: str = "small_denoiser"
    scheduler: str = "rflow_small"
    is_small: bool = True
    #: The record that `preprocess` follows.
    data: dict[str, Any] = field(default_factory=dict)

    @property
    def optimizer(self) -> type[torch.optim.Optimizer]:
        return Muon if self.denoiser.startswith("laptop") else torch.optim.Adam

    @property
    def lr_decay(self) -> float:
        return 0.5 if self.denoiser.startswith("laptop") else 1.0

    @property
    def loss(self) -> type[torch.nn.Module]:
        return torch.nn.MSELoss if self.denoiser.startswith("laptop") else torch.nn.L1Loss

    def preprocess(self, preprocessing: Preprocessing, scans: Sequence[Scan]) -> Preprocessing:
        """The preprocessing with the planned value for each option that wasn't given."""
        return as_recorded(preprocessing, self.data, scans)


def plan_autoencoder(
    scans: Sequence[Scan],
    preprocessing: Preprocessing,
    weights: Location | None,
    output_dir: Location | None,
    runtime: Runtime,
    small: bool,
) -> Plan:
    """Plan the autoencoder's training, with the spacing and the padding that a diffusion model will need."""
    training = [scan for scan in scans if "training" in scan.sections]
    unplanned = Plan(max_steps=1200, is_small=small)
    plan = _resumed(output_dir, "autoencoder", unplanned)
    if plan is None:
        record = read_config(find_model(weights, "autoencoder")).get(DATA_KEY, {}) if weights else {}
        plan = replace(unplanned, data=record)
        if not small:
            plan = replace(plan, batch_size=_batch_for_nvidias("autoencoder", _PATCH**3, len(training), runtime))
            # Norms see the padding, which shifts a scan's intensities. Only scans below a patch's size train with it.
            if (
                training
                and not weights
                and np.median([preprocessing.grid_of(s)[0] for s in training], 0).min() >= _PATCH
            ):
                plan = replace(plan, data={"pad_to": DOWNSAMPLING[False], "intensity_ranges": {}})
        elif training and not weights:
            plan = _plan_small_autoencoder(training, preprocessing, runtime)
    return replace(plan, data=preprocessing_record(plan.preprocess(preprocessing, training).describe(), training))


def plan_diffusion(
    shapes: Sequence[Sequence[int]],
    diffusion_weights: Location | None,
    output_dir: Location | None,
    runtime: Runtime,
    small: bool,
    levels: int | None = None,
    name: str = "diffusion",
) -> Plan:
    """Plan the training of a denoiser, or with the `name` of a ControlNet, on latents of these spatial shapes."""
    if levels and (diffusion_weights or not small):
        raise ValueError(f"levels is {levels}, but only a new denoiser of --small has planned levels. Leave it unset.")
    plan = _resumed(output_dir, name, Plan(is_small=small))
    if plan is None:
        voxels = np.median(np.prod(shapes, axis=1))
        if not small:
            largest = int(np.prod(shapes, axis=1).max())
            return Plan(batch_size=_batch_for_nvidias("diffusion", largest, len(shapes), runtime), is_small=False)
        if diffusion_weights:
            return Plan()
        batch = _clamped(_BATCH_VOXELS * _factor(runtime) / voxels, min(_LARGEST_BATCH * _factor(runtime), len(shapes)))
        # A few scans are learnt by heart long before the time is up.
        steps = min(round(_TRAINING_VOXELS * _factor(runtime) ** 2 / (batch * voxels), -2), 600 + 15 * len(shapes))
        halvings = min(int(length & -length).bit_length() for shape in shapes for length in shape)
        levels = levels or min(_levels(voxels), halvings)
        plan = Plan(batch, max(int(steps), 400), 5e-3, 0.99, scheduler="rflow_laptop")
    return replace(plan, denoiser=f"laptop_denoiser_{levels}") if levels else plan


def _plan_small_autoencoder(scans: Sequence[Scan], preprocessing: Preprocessing, runtime: Runtime) -> Plan:
    extents, spacings = (np.array(each) for each in zip(*map(preprocessing.grid_of, scans), strict=True))
    spacing = np.median(spacings, axis=0)
    if preprocessing.is_given("spacing") or preprocessing.grid == "maisi":
        sizes = extents
    else:
        while _usual_voxels(sizes := extents * spacings / spacing) > _SCAN_VOXELS * _factor(runtime):
            spacing = np.maximum(spacing, 1.02 * spacing.min())  # The finest axes give way first.
    is_kept = np.allclose(spacings, spacing, rtol=0.01)
    pad_to = DOWNSAMPLING[True] * 2 ** (_levels(np.median(sizes.prod(axis=1)) / DOWNSAMPLING[True] ** 3) - 1)
    patch = np.minimum(np.ceil(np.median(sizes, axis=0) / pad_to) * pad_to, 32).astype(int).tolist()
    data = {"spacing": None if is_kept else spacing.round(2).tolist(), "pad_to": pad_to, "intensity_ranges": {}}
    batch = 2 * _factor(runtime)
    return Plan(batch, 200, 1e-3, patch_size=patch, autoencoder="laptop_autoencoder", data=data)


def _usual_voxels(sizes: np.ndarray) -> float:
    """Those of the median scan, unless the largest has over four times as many."""
    voxels = sizes.prod(axis=1)
    return max(np.median(voxels), voxels.max() / 4)


def _levels(latent_voxels: float) -> int:
    return _clamped(1 + math.ceil(math.log(latent_voxels / _ATTENDING_VOXELS, 8)), 4, least=2)


def _batch_for_nvidias(name: str, voxels: int, examples: int, runtime: Runtime) -> int:
    if runtime.device.type == "cuda":
        room = torch.cuda.get_device_properties(runtime.device).total_memory / 4 / _BYTES_PER_VOXEL[name]
    else:
        room = _BATCH_VOXELS / 4
    return _clamped(room // voxels, min(_LARGEST_BATCH, examples // _LEAST_BATCHES))


def _clamped(value: float, most: int, least: int = 1) -> int:
    return max(min(round(value), most), least)


def _factor(runtime: Runtime) -> int:
    return _GPU_FACTOR if runtime.device.type == "cuda" else 1


def _resumed(output_dir: Location | None, name: str, unplanned: Plan) -> Plan | None:
    saved = read_checkpoint(checkpoint_path(output_dir, name)) if output_dir else None
    if saved is None:
        return None
    if saved["plan"] and saved["plan"]["is_small"] == unplanned.is_small:
        return Plan(**saved["plan"])
    return unplanned if unplanned.is_small else replace(unplanned, batch_size=1)
