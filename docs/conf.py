"""Sphinx settings. Neither the build nor the pages need a network."""

import re

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

import flowkit

project = "flowkit"
copyright = "2026, the flowkit contributors"
release = flowkit.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme = "furo"
html_title = "flowkit"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_math_renderer = "mathml"


def mathml(node, as_block):
    # The converter knows only \bigl and \bigr for a larger bracket, and sets \log without space.
    latex = re.sub(r"\\([bB]ig)\b", r"\\\1l", node.astext())
    return tex2mathml(re.sub(r"\\log\b", r"\\,\\log\\,", latex), as_block=as_block)


def inline_math(writer, node):
    writer.body.append(mathml(node, False))
    raise nodes.SkipNode


def block_math(writer, node):
    writer.body.append(f'<div class="formula">{mathml(node, True)}</div>')
    raise nodes.SkipNode


def setup(app):
    # Browsers draw MathML themselves, where MathJax would be fetched from the network.
    app.add_html_math_renderer("mathml", (inline_math, None), (block_math, None))
