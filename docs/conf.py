"""Sphinx's settings for `make docs`. Its root is the repository's, so links work in both."""

project = "specdec"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "experiments/*.md"]
html_theme = "furo"
html_title = "specdec"
myst_heading_anchors = 4

default_role = "code"  # docstrings put code in single backticks
autodoc_default_options = {"members": True, "exclude-members": "__new__"}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_class_signature = "separated"  # a plug-in's `__new__` would hide its arguments
python_use_unqualified_type_names = True
maximum_signature_line_length = 90


def setup(app):
    app.connect("autodoc-skip-member", keep_constructors)


def keep_constructors(app, kind, name, member, skip, options):
    """A constructor shows a class's arguments, even if it has no docstring."""
    return False if name == "__init__" and member is not object.__init__ else None
