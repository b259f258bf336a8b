"""The scans and the network of an autoencoder's training."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from monai_ext.data.io.discovery import Inputs
from monai_ext.data.scan import Scan
from monai_ext.networks.weights.loading import Autoencoder, autoencoder_from_pretrained
from monai_ext.networks.weights.state_dicts import HIDDEN_ARGUMENTS, PLAIN, RUN_ARGUMENTS, weights_id
from monai_ext.runtime.runtime import Runtime
from monai_ext.training.autoencoder import build, check_autoencoder, conflict
from monai_ext.training.batches import set_seed
from monai_ext.training.checkpoints import SCRATCH
from monai_ext.training.initialization import quick_start_autoencoder
from monai_ext.utils.arguments import flag, per_axis
from monai_ext.workflows.batch.pipeline import on_main
from monai_ext.workflows.batch.preflight import list_scans
from monai_ext.workflows.training.presets import chosen_arguments, from_preset

logger = logging.getLogger(__name__)

# The constructor arguments that a runtime has too, each with the value by which the runtime asks for nothing.
_SHARED_WITH_RUNTIME = {"num_splits": 1, "dim_split": None, "scratch_dir": None}


def list_training_scans(
    inputs: Inputs | None,
    modality: str | None = None,
    dataset_dir: str | os.PathLike | None = None,
    runtime: Runtime | None = None,
) -> list[Scan]:
    """The scans for `RandomPatches` and `CentralPatches`, the same on all ranks. The arguments are those of `train`."""
    if inputs is None:
        return []
    layout = (runtime or Runtime()).layout
    scans = on_main(layout, partial(list_scans, inputs, modality, dataset_dir))
    counts = [sum(section in scan.sections for scan in scans) for section in ("training", "validation")]
    if not counts[0]:
        raise ValueError(f'{inputs} lists no scan under "training".')
    if layout.is_main:
        logger.info("Scans for training: %d, for validation: %d.", *counts)
    return scans


def build_autoencoder(
    definition: Callable[..., Autoencoder] | None = None,
    *,
    weights: str | os.PathLike | None = None,
    quick_start: bool = False,
    seed: int = 0,
    patch_size: int | Sequence[int] = 64,
    runtime: Runtime | None = None,
    **arguments: Any,
) -> Autoencoder:
    """
    The autoencoder for a training, on the runtime's device.

    Args:
        definition: the class with its arguments, from `from_preset` or `functools.partial`. By default it is MAISI's.
        weights: the weights to start from. Their architecture takes a preset's place. A value that you have set is
            obeyed, or refused if the weights don't fit it.
        quick_start: give a new network initial weights from which it learns much more in a few hundred steps.
        seed: decides the initial weights.
        patch_size: the size of its patches, whose longest axis is the default `dim_split`.
        runtime: how to run the network. By default it is `Runtime()`.
        arguments: constructor arguments that take the place of those in `definition`.
    """
    runtime = runtime or Runtime()
    definition = definition or from_preset("maisi_autoencoder")
    given = {**getattr(definition, "keywords", {}), **arguments}
    for name, unset in _SHARED_WITH_RUNTIME.items():
        if name in given and getattr(runtime, name) not in (unset, given[name]):
            raise conflict(name, given[name], getattr(runtime, name))

    set_seed(seed)
    if weights:
        network = _load(weights, definition, {**chosen_arguments(definition), **arguments})
    else:
        network = build("autoencoder", partial(definition, **arguments) if arguments else definition)
    check_autoencoder(network)
    if flag("quick_start", quick_start) and not weights:
        quick_start_autoencoder(network)

    network.start = weights_id(network) if weights else SCRATCH  # type: ignore[assignment]
    own = {name: getattr(network, name) for name in given.keys() & _SHARED_WITH_RUNTIME}
    runtime.place(network).dim_split = runtime.split_axis(per_axis("patch_size", patch_size, int))
    for name, value in own.items():
        setattr(network, name, value)
    return network


def _load(weights: str | os.PathLike, definition: Any, arguments: dict[str, Any]) -> Autoencoder:
    """The weights' network with these arguments, of which none may contradict the architecture that they bring."""
    named_class: Any = getattr(definition, "func", definition)
    # An old file doesn't tell its class, and is taken for MAISI's unless the user has named the other.
    is_plain = getattr(named_class, "saved_as", None) == PLAIN
    load = named_class.from_pretrained if is_plain else autoencoder_from_pretrained
    own: dict[str, Any] = {}
    # These would load whatever their value, and then spoil what the weights have learnt.
    hidden = [name for name in HIDDEN_ARGUMENTS if name in arguments]
    if hidden:
        with suppress(ValueError):  # A bare file of an unknown architecture brings none.
            own = load(weights).config
    try:
        for name in hidden:
            if own and own[name] != arguments[name]:
                raise ValueError(f"{weights} has {name}={own[name]}, not {arguments[name]}.")
        return load(weights, **arguments)
    except ValueError as error:
        architecture = sorted(arguments.keys() - RUN_ARGUMENTS)
        if not architecture:
            raise
        raise ValueError(
            f"{error} The key `weights` brings its own architecture, which may conflict with the autoencoder's "
            f"{', '.join(architecture)}. Set only one."
        ) from None
