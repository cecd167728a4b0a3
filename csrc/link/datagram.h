/* The unencrypted frame of a datagram: all that is parsed before OpenSSL has vouched for it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct datagram {
    uint8_t kind;
    uint32_t session;
    const uint8_t *records;
    size_t records_bytes;
    uint64_t sequence; /* of a cell */
    bool is_greeting;  /* a handshake's first message */
};

bool datagram_parse(struct datagram *parsed, const uint8_t *bytes, size_t length);
void datagram_write_header(uint8_t *bytes, uint8_t kind, uint32_t session);
