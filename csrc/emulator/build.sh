#!/bin/sh
# Builds the stand-ins for libcuda.so.1 and libnvidia-ml.so.1 into DEST/emulator.
set -eu
source_dir=$(cd "$(dirname "$0")" && pwd)
destination=${1:?usage: build.sh DEST}/emulator
mkdir -p "$destination"
scratch=$(mktemp -d "$destination/build.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

# Each stand-in depends on the real library under another name, so every symbol that it does not
# define is found there. An empty library takes the real one's place at link time.
build() {
    name=$1 real_name=$2
    shift 2
    echo 'int placeholder;' |
        ${CC:-cc} -shared -fPIC -x c - -Wl,-soname,"$real_name" -o "$scratch/$real_name"
    ${CC:-cc} -std=gnu11 -O2 -Wall -Wextra -D_GNU_SOURCE -fPIC -fvisibility=hidden ${CFLAGS:-} \
        -DREAL_LIBRARY="\"$real_name\"" -shared "$@" -o "$scratch/$name" \
        -Wl,-soname,"$name" -Wl,-Bsymbolic -Wl,-z,nodelete -Wl,-z,defs \
        -Wl,--no-as-needed "$scratch/$real_name" -ldl -pthread
    mv -f "$scratch/$name" "$destination/$name"
}

build libcuda.so.1 libreal-cuda.so "$source_dir"/*.c
build libnvidia-ml.so.1 libreal-nvml.so "$source_dir"/nvml/*.c
