#!/bin/sh
# Leaves a .venv whose Python fits specdec, and keeps one that already does.
# Usage: make_venv.sh [PYTHON]
set -eu
wanted=${1:-} versions="3.13 3.12 3.11"

# MLX has no build for Intel Macs, nor so for a Python that runs under Rosetta.
fits() {
  "$1" -c '
import platform, sys
is_named = "%d.%d" % tuple(sys.version_info[:2]) in sys.argv[1].split()
sys.exit(not (is_named and (sys.platform != "darwin" or platform.machine() == "arm64")))
' "$versions" 2>/dev/null
}
version_of() { "$1" --version 2>&1; }
fail() {
  echo "$1 specdec needs Python 3.11 to 3.13 (on a Mac, for Apple silicon). $2" >&2
  exit 1
}

if [ -n "$wanted" ] && ! fits "$wanted"; then
  fail "PYTHON=$wanted does not fit:" "Name another, or leave PYTHON out."
fi
if fits .venv/bin/python && [ -x .venv/bin/pip ] &&
  { [ -z "$wanted" ] || [ "$(version_of "$wanted")" = "$(version_of .venv/bin/python)" ]; }; then
  exit
fi
if [ -e .venv ]; then
  [ -f .venv/pyvenv.cfg ] || fail ".venv is no virtual environment, and" "Move it away."
  echo "Making .venv again, since its Python does not fit."
  rm -rf .venv
fi

for python in "$wanted" python3 $(printf 'python%s ' $versions); do
  if [ -n "$python" ] && fits "$python"; then
    exec "$python" -m venv .venv
  fi
done

# uv fetches a Python. Any Python can install uv itself.
uv=$(command -v uv || echo build/uv/bin/uv)
if [ ! -x "$uv" ]; then
  echo "Installing uv into build/uv, to fetch a Python that fits."
  { python3 -m venv build/uv && build/uv/bin/python -m pip install --quiet uv; } ||
    fail "No Python here fits:" "Install one, or uv, and try again."
fi
"$uv" venv --seed --python "${versions%% *}" .venv ||
  fail "uv could not fetch a Python:" "Install one, and give it as PYTHON=."
