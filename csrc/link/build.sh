#!/bin/sh
# Builds the link's data path into the folder given. Needs the headers of OpenSSL 3.
set -eu
here=$(dirname "$0")
draft="$1/vllm-cc-link.$$"
trap 'rm -f "$draft"' EXIT

if ! printf '#include <openssl/core_names.h>\n' | ${CC:-cc} ${CFLAGS:-} -E - >/dev/null 2>&1; then
  echo "csrc/link needs a C compiler and the headers of OpenSSL 3 (libssl-dev)" >&2
  exit 1
fi

${CC:-cc} -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -Wshadow -pthread \
  -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -fstack-protector-strong -fPIE -pie -Wl,-z,relro,-z,now \
  ${CFLAGS:-} "$here"/*.c -o "$draft" ${LDFLAGS:-} -lssl -lcrypto
# A rename, because a link that is up may be running the old file.
mv -f "$draft" "$1/vllm-cc-link"
