"""Where pickles of whole models that were made with version 0.1 look for the settings."""

from monai_ext.execution.settings import Settings as Execution

__all__ = ["Execution"]
