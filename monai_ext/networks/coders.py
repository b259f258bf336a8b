"""Where pickles of whole models that were made with version 0.1 look for the encoder and the decoder."""

from monai_ext.networks.architecture import MaisiDecoder, MaisiEncoder

__all__ = ["MaisiDecoder", "MaisiEncoder"]
