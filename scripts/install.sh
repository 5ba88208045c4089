#!/usr/bin/env bash
# Creates .venv with the Python of .python-version, and installs the project into it with uv.
# Usage: scripts/install.sh [EXTRA,...]
set -euo pipefail
cd "$(dirname "$0")/.."
project_directory=$PWD
python_version=$(<.python-version)

fail() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

uv=$(command -v uv || echo "$project_directory/.tools/uv/bin/uv")
if [ ! -x "$uv" ]; then
  echo "Installing uv into .tools/uv"
  # Outside the project, so that pyenv does not apply .python-version to python3.
  (cd / && python3 -m pip install --quiet --no-warn-script-location --root-user-action ignore \
    --only-binary :all: --target "$project_directory/.tools/uv" uv) ||
    fail "cannot install uv with 'python3 -m pip'. Install uv (https://docs.astral.sh/uv/) and retry."
fi

python_request=">=$python_version.2,==$python_version.*"
if ! .venv/bin/python -V 2>/dev/null | grep -Eq " $python_version\.([2-9]|[1-9][0-9])"; then
  echo "Creating .venv with Python $python_version"
  "$uv" venv --clear --seed --python "$python_request" .venv ||
    fail "Python $python_version.2 or a later $python_version.x is required, and uv could neither find nor download it." \
      "Install it, put python$python_version on PATH and retry."
fi

echo "Installing the project and its dependencies into .venv (about 7 GB)"
# A native package with no wheel for this platform fails at once instead of compiling.
"$uv" pip install --python .venv --constraints constraints.txt --compile-bytecode \
  --only-binary numpy,pandas,pyarrow,ray,scipy,torch --editable ".${1:+[$1]}"
