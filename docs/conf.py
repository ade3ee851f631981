"""Sphinx settings. Neither the build nor the pages need a network."""

import re
import runpy
import sys
from pathlib import Path

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

import flowkit

project = "flowkit"
copyright = "2026, the flowkit contributors"
release = flowkit.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
exclude_patterns = ["_build"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
# What a class inherits from flowkit is shown, and what it inherits from these is not.
_OUTSIDE = (
    "object, Module, Transform, Distribution, Sequence, Generic, tuple, _BasicAugmentationBase"
)
autodoc_default_options = {"members": True, "show-inheritance": True, "inherited-members": _OUTSIDE}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "signature"
autodoc_preserve_defaults = True
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 90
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


def add_flags(app, name, source):
    if name == "flags":
        reference = runpy.run_path(str(Path(__file__).with_name("flags.py")))["reference"]
        source[0] = source[0].replace("%FLAGS", reference())


def is_borrowed(app, what, name, member, skip, options):
    """Leave out a method that another library defines."""
    module = getattr(member, "__module__", None) or "flowkit"
    return True if callable(member) and not module.startswith("flowkit") else None


def public_bases(app, name, kind, options, bases):
    """Name the nearest bases that a program can import."""

    def is_public(base):
        top = base.__module__.split(".")[:2]
        package = sys.modules[".".join(top)]
        return not top[0].startswith("flowkit") or base.__name__ in package.__all__

    bases[:] = dict.fromkeys(next(filter(is_public, base.__mro__)) for base in kind.__bases__)


def setup(app):
    app.connect("autodoc-process-bases", public_bases)
    app.connect("source-read", add_flags)
    app.connect("autodoc-skip-member", is_borrowed)
    # Browsers draw MathML themselves, where MathJax would be fetched from the network.
    app.add_html_math_renderer("mathml", (inline_math, None), (block_math, None))
