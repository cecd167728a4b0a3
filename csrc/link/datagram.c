#include "datagram.h"

#include "bytes.h"
#include "protocol.h"

/* OpenSSL ends a session over some kinds of forged record, so it is shown one kind only. */
static bool parse_cell(struct datagram *parsed, const uint8_t *record, size_t length) {
    parsed->records = record;
    parsed->records_bytes = length;
    parsed->sequence = load_number(record + RECORD_SEQUENCE_AT, 6);
    return record[0] == RECORD_DATA &&
           load_number(record + RECORD_VERSION_AT, 2) == RECORD_DTLS_1_2 &&
           load_number(record + RECORD_EPOCH_AT, 2) == RECORD_DATA_EPOCH &&
           load_number(record + RECORD_LENGTH_AT, 2) == length - RECORD_HEADER_BYTES;
}

static bool parse_handshake(struct datagram *parsed, const uint8_t *body, size_t length) {
    const uint8_t *record = parsed->records = body + 2;
    parsed->records_bytes = load_number(body, 2);
    parsed->is_greeting = record[0] == RECORD_HANDSHAKE &&
                          load_number(record + RECORD_EPOCH_AT, 2) == 0 &&
                          record[RECORD_HEADER_BYTES] == MESSAGE_CLIENT_HELLO;
    return parsed->records_bytes > RECORD_HEADER_BYTES && parsed->records_bytes <= length - 2;
}

bool datagram_parse(struct datagram *parsed, const uint8_t *bytes, size_t length) {
    if (length <= CELL_OVERHEAD || bytes[0] != PROTOCOL_VERSION)
        return false;
    *parsed = (struct datagram){
        .kind = bytes[HEADER_KIND_AT],
        .session = (uint32_t)load_number(bytes + HEADER_SESSION_AT, 4),
    };
    if (parsed->kind == KIND_CELL)
        return parse_cell(parsed, bytes + HEADER_BYTES, length - HEADER_BYTES);
    return parsed->kind == KIND_HANDSHAKE &&
           parse_handshake(parsed, bytes + HEADER_BYTES, length - HEADER_BYTES);
}

void datagram_write_header(uint8_t *bytes, uint8_t kind, uint32_t session) {
    bytes[0] = PROTOCOL_VERSION;
    bytes[HEADER_KIND_AT] = kind;
    store_number(bytes + HEADER_SESSION_AT, 4, session);
}
