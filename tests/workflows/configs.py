"""Running bundle configs in this process. `train+tiny` is a config with an overlay, and `0.3/train` a released one."""

from copy import deepcopy
from pathlib import Path

from monai.bundle import ConfigWorkflow

from monai_ext.workflows.config.bundle import BUNDLE

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY = Path(__file__).with_name("tiny.yaml")


def files(names):
    def file(name):
        if name == "tiny":
            return TINY
        version, _, name = name.rpartition("/")
        return (FIXTURES / f"configs_{version}" if version else BUNDLE / "configs") / f"{name}.yaml"

    return [str(file(name)) for name in names.split("+")]


def start(names, **keys):
    """The workflow, initialised. The keys act as a last overlay does."""
    keys = {key: str(value) if isinstance(value, Path) else deepcopy(value) for key, value in keys.items()}
    meta_file = str(BUNDLE / "configs" / "metadata.json")
    workflow = ConfigWorkflow(files(names), meta_file, logging_file=False, workflow_type=None, **keys)
    workflow.initialize()
    return workflow


def run_here(names, **keys):
    return start(names, **keys).run()[0]
