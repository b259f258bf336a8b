"""Sphinx's settings. The package must be installed."""

import monai_ext

project = "monai-ext"
release = monai_ext.__version__
copyright = "The monai-ext authors"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_use_ivar = True
