#!/bin/sh
# Builds the wheel of the project in the current folder into DEST.
set -eu
destination=${1:?usage: build-wheel.sh DEST}
uv build --wheel --python python3 --out-dir "$destination"

# setup.py goes on without a native part that fails to build. The image must have them all.
contents=$(python3 -m zipfile --list "$destination"/*.whl)
for part in vllm-cc-link emulator/libcuda.so.1 emulator/libnvidia-ml.so.1; do
  case $contents in
    *"vllm_cc/_native/$part "*) ;;
    *) echo "the wheel lacks $part: see the build's output above" >&2 && exit 1 ;;
  esac
done
