"""Planning a training from the sizes of its data and from the device. A resumed run keeps the plan that it had."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from monai_ext.data.record import SAME_SPACING, as_recorded, preprocessing_record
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
# A denoiser must see a few thousand examples, so larger scans would leave it too few steps.
_SCAN_VOXELS = 56**3
_BATCH_VOXELS = 45_000
_TRAINING_VOXELS = 112_000_000
_GPU_FACTOR = 8
# NVIDIA's networks get a batch of up to a quarter of a GPU's memory, at so many bytes for each voxel of their input.
_BYTES_PER_VOXEL = {"autoencoder": 8_000, "diffusion": 20_000}
_LARGEST_BATCH = 8
_LEAST_BATCHES = 8  # in an epoch
_ATTENDING_VOXELS = 500  # A level is added until the deepest has no more than these.


# For a small training that isn't planned, each model's learning rate, and its factor at each step.
_FIXED_RATES = {
    "diffusion": (2e-3, lambda step: max(0.05, min(1, 1.5 - step / 270))),
    "controlnet": (1e-3, lambda step: max(0.05, 0.5 ** (step / 80))),
}


@dataclass(frozen=True)
class Plan:
    """
    What a config takes for the keys that the user leaves to it. All but the batch are for the overlay `small`.

    Its defaults are the fixed recipe for what isn't planned: other weights to fine-tune, and a run without a plan.

    Attributes:
        model: the model that is trained.
        is_laptop: whether the denoiser is one of the presets `laptop`, which have a recipe of their own.
        data: the record that `preprocess` follows.
    """

    model: str
    is_small: bool
    is_laptop: bool = False
    batch_size: int = 2
    max_steps: int = 400
    lr_decay: float | None = None
    ema_decay: float | None = None
    patch_size: Any = 32
    autoencoder: str = "small_autoencoder"
    denoiser: str = "small_denoiser"
    data: dict[str, Any] = field(default_factory=dict)

    @property
    def learning_rate(self) -> float:
        return 5e-3 if self.is_laptop else _FIXED_RATES.get(self.model, (1e-3, None))[0]

    @property
    def lr_schedule(self) -> Any:
        return None if self.is_laptop else _FIXED_RATES.get(self.model, (1e-3, None))[1]

    @property
    def optimizer(self) -> type[torch.optim.Optimizer]:
        return Muon if self.is_laptop else torch.optim.AdamW if self.model == "controlnet" else torch.optim.Adam

    @property
    def loss(self) -> type[torch.nn.Module]:
        return torch.nn.MSELoss if self.is_laptop else torch.nn.L1Loss

    @property
    def scheduler(self) -> str:
        return "rflow_laptop" if self.is_laptop else "rflow_small"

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
    unplanned = Plan("autoencoder", small, max_steps=1200, lr_decay=1.0)
    plan = _resumed(output_dir, unplanned)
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
    unplanned = Plan(name, small)
    resumed = _resumed(output_dir, unplanned)
    if resumed and levels and resumed.denoiser != f"laptop_denoiser_{levels}":
        raise ValueError(f"levels is {levels}, but the run that is resumed has a {resumed.denoiser}. Leave it unset.")
    if resumed:
        return resumed
    voxels = np.prod(shapes, axis=1)
    if not small:
        return replace(unplanned, batch_size=_batch_for_nvidias("diffusion", voxels.max(), len(shapes), runtime))
    if diffusion_weights and not read_config(find_model(diffusion_weights, "diffusion")).get("prior"):
        return unplanned

    factor = _factor(runtime)
    batch = _clamped(_BATCH_VOXELS * factor / voxels.mean(), min(_LARGEST_BATCH * factor, len(shapes)))
    # A few tiny scans are learnt by heart long before the time is up.
    steps = min(round(_TRAINING_VOXELS * factor**2 / (batch * voxels.mean()), -2), 3000 + 15 * len(shapes))
    return replace(
        unplanned,
        is_laptop=True,
        batch_size=batch,
        max_steps=unplanned.max_steps if diffusion_weights else max(int(steps), unplanned.max_steps),
        lr_decay=0.5,
        ema_decay=0.99,
        denoiser=f"laptop_denoiser_{levels or _levels(np.median(voxels))}",
    )


def _plan_small_autoencoder(scans: Sequence[Scan], preprocessing: Preprocessing, runtime: Runtime) -> Plan:
    extents, spacings = (np.array(each) for each in zip(*map(preprocessing.grid_of, scans), strict=True))
    spacing = np.median(spacings, axis=0)
    if preprocessing.is_given("spacing") or preprocessing.grid == "maisi":
        sizes = extents
    else:
        while _usual_voxels(sizes := extents * spacings / spacing) > _SCAN_VOXELS * _factor(runtime):
            spacing = np.maximum(spacing, 1.02 * spacing.min())  # The finest axes give way first.
    is_kept = np.allclose(spacings, spacing, rtol=SAME_SPACING)
    pad_to = DOWNSAMPLING[True] * 2 ** (_levels(np.median(sizes.prod(axis=1)) / DOWNSAMPLING[True] ** 3) - 1)
    patch = np.minimum(np.ceil(np.median(sizes, axis=0) / pad_to) * pad_to, 32).astype(int).tolist()
    rounded = [float(f"{step:.3g}") for step in spacing]
    data = {"spacing": None if is_kept else rounded, "pad_to": pad_to, "intensity_ranges": {}}
    plan = Plan("autoencoder", is_small=True, batch_size=2 * _factor(runtime), max_steps=200, lr_decay=1.0)
    return replace(plan, patch_size=patch, autoencoder="laptop_autoencoder", data=data)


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


def _resumed(output_dir: Location | None, unplanned: Plan) -> Plan | None:
    """The plan of the run that is resumed, if any. It leaves the decays to the checkpoint."""
    saved = read_checkpoint(checkpoint_path(output_dir, unplanned.model)) if output_dir else None
    if saved is None:
        return None
    if saved["plan"] and saved["plan"]["is_small"] == unplanned.is_small:
        return replace(Plan(**saved["plan"]), lr_decay=None, ema_decay=None)
    if saved["plan"] and (saved["plan"]["is_laptop"] or saved["plan"]["autoencoder"].startswith("laptop")):
        raise ValueError(f"The run in {output_dir} began with --small. Give that again, or choose another output_dir.")
    return replace(unplanned, lr_decay=None, batch_size=unplanned.batch_size if unplanned.is_small else 1)
