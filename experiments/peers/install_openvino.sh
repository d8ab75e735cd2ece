#!/usr/bin/env bash
# Gives OpenVINO an environment of its own, since its exporter needs an older transformers.
# Usage: install_openvino.sh PYTHON FOLDER
set -euo pipefail
python=$1 folder=$2
[ -f "$folder/installed" ] && exit

torch=$("$python" -c "from importlib.metadata import version; print(version('torch').split('+')[0])")
"$python" -m venv "$folder"
"$folder/bin/python" -m pip install --quiet --no-compile \
  "torch==$torch" "openvino-genai==2026.4.1.*" optimum-intel==2.2.0
# The first reports each use. The second is not needed, and fails beside a CPU build of PyTorch.
"$folder/bin/python" -m pip uninstall --quiet --yes openvino-telemetry torchvision
touch "$folder/installed"
