"""Prints the figures as Markdown tables. The exit status is 1 if one misses its target."""

from __future__ import annotations

import argparse
import importlib
import os
import sys

import monai
import torch

SECTIONS = [
    "gpu",
    "gpu_compiled",
    "denoiser",
    "python_time",
    "plain",
    "inference",
    "scaling",
    "training",
    "splits",
    "ranks",
    "traffic",
    "budget",
    "compilation",
    "cache",
    "diffusion",
    "whole_step",
    "patches",
    "large",
]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; default: all but large"
    )
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, cuda:1, ...")
    args = parser.parse_args()
    unknown = set(args.sections) - set(SECTIONS)
    if unknown:
        parser.error(f"there is no section {', '.join(unknown)}")

    hardware = f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    print(f"torch {torch.__version__}, MONAI {monai.__version__}, {hardware}, device {args.device}")
    met = True
    for section in args.sections or SECTIONS[:-1]:
        print(f"\n## {section}\n\n| work | quantity | ours | peer | ratio | target |\n|---|---|---|---|---|---|")
        for row in importlib.import_module(f"benchmarks.{section}").run(args.device):
            print(row, flush=True)
            met &= row.met
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
