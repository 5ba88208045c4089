#!/usr/bin/env bash
# Installs MinIO for the tests from conda-forge into .tools/minio, unless it is already installed.
set -euo pipefail
cd "$(dirname "$0")/.."

if command -v minio >/dev/null || [ -x .tools/minio/bin/minio ]; then
  exit
fi
if ! command -v micromamba >/dev/null; then
  echo "error: the cluster test runs MinIO. Put minio or micromamba (https://mamba.readthedocs.io) on PATH and retry." >&2
  exit 1
fi
echo "Installing MinIO into .tools/minio"
micromamba create --quiet --yes --prefix "$PWD/.tools/minio" --channel conda-forge minio-server >/dev/null
