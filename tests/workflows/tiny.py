"""Tiny networks and synthetic scans for the tests of training."""

import json
from functools import partial

import nibabel as nib
import numpy as np
import safetensors.torch
from ignite.engine import Events
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.nets import PatchDiscriminator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.workflows import AutoencoderLosses, TrainingLoop

AUTOENCODER = partial(
    AutoencoderKlMaisi,
    spatial_dims=3,
    in_channels=1,
    out_channels=1,
    num_res_blocks=[1, 1, 1],
    num_channels=[4, 4, 4],
    attention_levels=[False] * 3,
    latent_channels=4,
    norm_num_groups=2,
)
DISCRIMINATOR = partial(PatchDiscriminator, spatial_dims=3, channels=2, in_channels=1, num_layers_d=1, norm="INSTANCE")
DENOISER = partial(
    DiffusionModelUNetMaisi,
    spatial_dims=3,
    in_channels=4,
    out_channels=4,
    num_channels=[4, 4],
    num_res_blocks=1,
    attention_levels=[False, False],
    num_head_channels=4,
    norm_num_groups=2,
    num_class_embeds=16,
    include_spacing_input=True,
)
REGIONS = {"include_top_region_index_input": True, "include_bottom_region_index_input": True}


def write_scans(folder):
    """Balls in air: three for training, of two modalities and two shapes, and one held out. Returns the datalist."""
    folder.mkdir(parents=True, exist_ok=True)
    sections = {"training": [], "validation": []}
    for name, section, modality, shape, spacing in [
        ("a", "training", "ct", (32, 32, 32), (1, 1, 2)),
        ("b", "training", "mri_t1", (30, 28, 12), (1.5, 1.5, 3)),
        ("c", "training", "ct", (40, 32, 32), (2, 2, 2)),
        ("d", "validation", "ct", (30, 31, 29), (1, 1, 2)),
    ]:
        radius = np.linalg.norm(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"), axis=0)
        ball = np.clip(4 * (0.9 - radius), 0, 1) * (0.7 + 0.2 * np.cos(6 * radius))
        array = ball * 2000 - 1000 if modality == "ct" else ball * 300
        nib.save(nib.Nifti1Image(array.astype(np.float32), np.diag([*spacing, 1])), folder / f"{name}.nii.gz")
        regions = {"top_region_index": [0, 1, 0, 0], "bottom_region_index": [0, 0, 0, 1]}
        sections[section].append({"image": f"{name}.nii.gz", "modality": modality, **regions})
    (folder / "datalist.json").write_text(json.dumps(sections))
    return folder / "datalist.json"


def add_labels(datalist):
    """Give each scan a label map: 1 above its median, and 5 in its brightest tenth. Returns the new datalist."""
    sections = json.loads(datalist.read_text())
    for entry in (entry for entries in sections.values() for entry in entries):
        scan = nib.load(datalist.parent / entry["image"])
        voxels = scan.get_fdata()
        labels = np.choose(np.digitize(voxels, np.quantile(voxels, [0.5, 0.9]), right=True), [0, 1, 5])
        entry["label"] = f"label_{entry['image']}"
        nib.save(nib.Nifti1Image(labels.astype(np.uint8), scan.affine), datalist.parent / entry["label"])
    datalist.with_name("labelled.json").write_text(json.dumps(sections))
    return datalist.with_name("labelled.json")


#: Settings of `train` that leave out what makes its result hard to predict.
PLAIN = {"losses": AutoencoderLosses(), "augmentation": [], "mr_augmentation": []}


def loop(max_steps=2, *handlers, **options):
    defaults = {"learning_rate": 1e-2, "checkpoint_every": 100, "warmup_steps": 0, "num_workers": 0}
    return TrainingLoop(**{"max_steps": max_steps, "handlers": handlers, **defaults, **options})


class AfterStep:
    """A handler that calls a function with the engine after each step, and keeps the step's figures."""

    def __init__(self, function=lambda engine: None):
        self.function, self.outputs = function, []

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, self)

    def __call__(self, engine):
        self.outputs.append(engine.state.output)
        self.function(engine)


def kill_after(step):
    def kill(engine):
        if engine.state.iteration == step:
            raise KeyboardInterrupt

    return AfterStep(kill)


def saved_weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def logged(output_dir, name):
    return EventAccumulator(str(output_dir / "tensorboard" / name), {"scalars": 0, "images": 0}).Reload()


def curve(output_dir, name, tag):
    return [event.value for event in logged(output_dir, name).Scalars(tag)]
