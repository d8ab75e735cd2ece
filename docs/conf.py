"""Sphinx's settings for `make docs`. Its root is the repository's, so links work in both."""

import re

from sphinx.ext.napoleon import GoogleDocstring
from sphinx.pycode import parser
from sphinx.util import inspect

from specdec.options.plugins import Plugin

project = "specdec"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.viewcode"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "experiments/*.md"]
html_theme = "furo"
html_title = "specdec"
myst_heading_anchors = 4

default_role = "code"  # docstrings put code in single backticks
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
python_use_unqualified_type_names = True
maximum_signature_line_length = 90

# The source describes a field in a plain comment, where Sphinx would read only those with "#:".
parser.comment_re = re.compile(r"^\s*#(?! type:| noqa) ?(.*)\r?\n?$")


def setup(app):
    app.connect("autodoc-process-signature", show_constructor)
    app.connect("autodoc-process-docstring", read_sections)


def read_sections(app, kind, name, member, options, lines):
    """Formats "Args:". As an extension, napoleon would take a field's "Words:" for its type."""
    lines[:] = GoogleDocstring(lines).lines()


def show_constructor(app, kind, name, member, options, signature, returns):
    """A plug-in's `__new__` takes anything, and would hide the arguments of its `__init__`."""
    if kind != "class" or not issubclass(member, Plugin):
        return None
    if member.__init__ is Plugin.__init__:
        return "()", None
    arguments = inspect.signature(member.__init__, bound_method=True)
    return inspect.stringify_signature(arguments, show_return_annotation=False), None
