"""The command line. Nothing heavy is imported until a command runs, so that --help answers at once."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from monai_ext import __version__

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns the exit status: 0 all done, 1 some inputs failed, 2 wrong usage."""
    options = vars(build_parser().parse_args(argv))

    from monai_ext.workflows.commands import run_command

    return run_command(options.pop("command"), options)


def build_parser() -> argparse.ArgumentParser:
    """Each option's `dest` is the name of the Python argument that it sets, whose default holds if it isn't given."""
    parser = argparse.ArgumentParser(
        prog="monai-ext",
        description="Encode CT and MR scans with the MAISI autoencoder, and decode them again.",
        epilog="Exit status: 0 all done, 1 some inputs failed, 2 wrong usage.",
    )
    parser.add_argument("--version", action="version", version=f"monai-ext {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", title="commands")

    demo = _command(commands, "demo", "train tiny models on a scan and draw the results; needs no download or GPU")
    demo.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help="your own scans (default: nibabel's)")
    demo.add_argument(
        "--output", dest="output_dir", default="monai_ext_demo", metavar="DIR", help="default: %(default)s"
    )
    demo.add_argument("--modality", default=None, metavar="M", help="of your own scans: ct, mr, mri_t1, ...")

    encode = _command(commands, "encode", "bring a latent cache up to date with some scans")
    _add_weights(encode)
    _add_cache(encode, writing=True)
    encode.add_argument(
        "--flip",
        dest="flips",
        action="append",
        metavar="AXES",
        help="also cache a mirrored view: x (left-right), y, z, xy, ...; may be repeated",
    )
    _add_scans(encode)
    _add_runtime(encode)

    decode = _command(commands, "decode", "decode a cache to scans on their sources' grids")
    _add_weights(decode)
    _add_cache(decode)
    _add_output(decode)
    _add_runtime(decode)

    reconstruct = _command(commands, "reconstruct", "encode and decode scans, without a cache")
    _add_weights(reconstruct)
    _add_output(reconstruct)
    _add_scans(reconstruct)
    _add_runtime(reconstruct)

    summary = "look after a latent cache"
    _add_cache_commands(commands.add_parser("cache", help=summary, description=summary))

    bundle = _command(commands, "bundle", "copy the packaged MONAI bundle into a folder")
    bundle.add_argument("folder", metavar="DIR")
    return parser


def _add_cache_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND", title="commands")
    info = _command(commands, "info", "say what a cache holds and how it was made")
    verify = _command(commands, "verify", "check every entry against its checksums")
    prune = _command(commands, "prune", "remove damaged entries, and those of scans that are gone, changed or unlisted")
    export = _command(commands, "export", "write the latents in NVIDIA's _emb.nii.gz layout")
    for command in (info, verify, prune, export):
        command.add_argument("cache_dir", metavar="DIR", help="the latent cache")
    prune.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    prune.add_argument("--force", action="store_true", help="go ahead even if all sources are gone")
    _add_output(export)

    import_ = _command(commands, "import", "add NVIDIA's _emb.nii.gz files to a cache, as frozen samples")
    import_.add_argument("inputs", nargs="+", metavar="INPUT", help="an _emb.nii.gz file, or a folder of them")
    _add_weights(import_)
    _add_cache(import_, writing=True)
    import_.add_argument("--modality", metavar="M", help="for files whose sidecar names none")


def _command(commands: argparse._SubParsersAction, name: str, summary: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
    parser.set_defaults(command=name)
    return parser


def _add_weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", required=True, metavar="W", help="the autoencoder: maisi-v1, maisi-v2, a folder or a weights file"
    )


def _add_cache(parser: argparse.ArgumentParser, writing: bool = False) -> None:
    parser.add_argument("--cache", dest="cache_dir", required=True, metavar="DIR", help="the latent cache")
    if writing:
        parser.add_argument(
            "--replace", action="store_true", help="discard its latents if they are of other weights or settings"
        )


def _add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", dest="output_dir", required=True, metavar="DIR", help="where the files go")


def _add_scans(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a scan, a folder of scans or a datalist")
    add = parser.add_argument_group("reading and preprocessing").add_argument
    add("--modality", metavar="M", help="ct, mr, mri_t1, ...; for scans whose datalist entry names none")
    add("--dataset-dir", metavar="DIR", help="where a datalist's relative paths start (default: its own folder)")
    add("--spacing", type=float, nargs="+", metavar="MM", help="resample to this voxel size: one number or three")
    add("--grid", choices=("pad", "maisi"), help="pad to multiples of 32 (default), or resize as NVIDIA does")
    add("--max-voxels", type=float, metavar="N", help="refuse larger scans (default: 2048^3)")


def _add_runtime(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running the network").add_argument
    add("--num-splits", type=int, metavar="S", help="split each volume into this many slabs (default: 1)")
    add("--dim-split", type=int, metavar="AXIS", help="split along this axis: 0, 1 or 2 (default: the longest)")
    add("--max-memory", metavar="SIZE", help="such as 8GB (default: from the free memory)")
    add(
        "--precision",
        choices=("auto", "float32", "tf32", "bfloat16", "float16"),
        default="auto",
        help="auto (the default) is float16 on CUDA and float32 elsewhere; an existing cache keeps its precision",
    )
    add("--ranks-per-volume", type=int, metavar="R", help="under torchrun (default: gcd of S and the world size)")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--compile", action="store_true", help="compile the network with torch.compile")
    add("--scratch-dir", metavar="DIR", help="for activations that don't fit the memory (default: the system's)")
