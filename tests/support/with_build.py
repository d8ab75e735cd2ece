"""Runs pytest on the extension in another folder: with_build.py FOLDER ISA [pytest's arguments]."""

import importlib.util
import sys
from pathlib import Path

import mlx.core  # noqa: F401  (loads the library that the extension links to)
import pytest

(file,) = Path(sys.argv[1]).rglob("_native*.so")
spec = importlib.util.spec_from_file_location("specdec.kernels._native", file)
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
if sys.argv[2] not in module.supported_isas():
    sys.exit(f"This build offers no {sys.argv[2]} kernels here, so every test would be skipped.")
sys.exit(pytest.main(sys.argv[3:]))
