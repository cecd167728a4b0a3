"""The program built from csrc/link, and the limits that its protocol.h sets."""

from vllm_cc.native import native_file

MAX_PEERS = 31
PACKET_BYTES = 4000
FINGERPRINT_BYTES = 32


def program() -> str:
    needs = "a C compiler and the headers of OpenSSL 3 (libssl-dev)"
    return str(native_file("vllm-cc-link", needs))
