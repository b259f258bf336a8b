"""The options of `monai-ext score`."""

from __future__ import annotations

import argparse

from monai_ext.cli.options import DATASET_DIR_HELP, DEVICE_HELP, add_output


def add_score(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("samples", nargs="+", metavar="SAMPLES", help="a folder that `sample` wrote, or scans, folders or datalists")
    add(
        "--real",
        nargs="+",
        action="extend",
        required=True,
        metavar="INPUT",
        help="the scans that the model was trained on, and held-out ones: scans, folders or datalists",
    )
    add_output(parser)
    add("--modality", metavar="M", help="the modality of scans whose datalist entry or record names none")
    add("--dataset-dir", metavar="DIR", help=f"for --real, {DATASET_DIR_HELP}")
    add(
        "--features",
        metavar="MODEL",
        help="an image model of the Hugging Face Hub, or its folder (default: facebook/dinov2-small)",
    )
    add("--slices", type=int, metavar="N", help="how many slices to take from each scan in each plane (default: 8)")
    add("--segmenter-steps", type=int, metavar="N", help="how long to train each segmenter; 0 skips it (default: 400)")
    add("--device", metavar="D", help=DEVICE_HELP)
