/* Every constant of the link's protocol.
 *
 * Each UDP datagram of a link has the same size, and is one of:
 *
 *   cell       version:1 kind:1 session:4 | DTLS header:13 nonce:8 | payload | tag:16
 *   handshake  version:1 kind:1 session:4 | length:2 | DTLS records | zeros
 *
 * A cell's payload is encrypted. It holds fragments of IP packets, then zeros:
 *
 *   fragment   length:2 offset:2 packet_length:2 packet_id:4 | bytes
 *
 * A dummy cell is all zeros. Numbers are big-endian.
 */
#pragma once

#include <stdint.h>

#define PROTOCOL_VERSION 1
#define KIND_HANDSHAKE 1
#define KIND_CELL 2

#define HEADER_KIND_AT 1
#define HEADER_SESSION_AT 2
#define HEADER_BYTES 6
#define HANDSHAKE_OVERHEAD (HEADER_BYTES + 2)

#define RECORD_VERSION_AT 1
#define RECORD_EPOCH_AT 3
#define RECORD_SEQUENCE_AT 5
#define RECORD_LENGTH_AT 11
#define RECORD_HEADER_BYTES 13
#define RECORD_HANDSHAKE 22
#define RECORD_DATA 23
#define RECORD_DTLS_1_2 0xFEFD
#define RECORD_DATA_EPOCH 1
#define MESSAGE_CLIENT_HELLO 1
#define CELL_OVERHEAD (HEADER_BYTES + RECORD_HEADER_BYTES + 8 + 16)

#define FRAGMENT_OFFSET_AT 2
#define FRAGMENT_PACKET_LENGTH_AT 4
#define FRAGMENT_ID_AT 6
#define FRAGMENT_HEADER_BYTES 10

#define CIPHER_SUITE "ECDHE-ECDSA-AES256-GCM-SHA384"
#define KEY_CURVE "P-256"
#define FINGERPRINT_BYTES 32

#define MIN_DATAGRAM_BYTES 512
#define MAX_DATAGRAM_BYTES 9000
/* The device's MTU. Larger packets need fewer headers and ACKs, but a lost cell costs more. */
#define MAX_PACKET_BYTES 4000
#define MAX_PEERS 31
/* A node's own address, and the subnet that it is a gateway for. */
#define MAX_SUBNETS 2
/* Split packets that may await their other fragments at once. */
#define REASSEMBLY_SLOTS 256

#define MICROSECOND INT64_C(1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)

#define HANDSHAKE_RESEND_AFTER (250 * MILLISECOND)
#define HANDSHAKE_TIMEOUT (5 * SECOND)
/* Also bounds the work, and the ticks, that forged greetings can take. */
#define HANDSHAKE_MIN_INTERVAL (500 * MILLISECOND)
#define HANDSHAKE_MAX_BACKLOG_BYTES 8192
/* A peer this quiet may have restarted, so a new handshake begins beside the old session. */
#define SILENCE_BEFORE_HANDSHAKE (1 * SECOND)
/* A peer this quiet is gone, and its address is no longer sent cells. */
#define SILENCE_BEFORE_DOWN (10 * SECOND)
/* How long cells under the last key are still accepted. */
#define OLD_KEY_GRACE (2 * SECOND)
/* A key that is this long overdue is dropped: blocking handshakes cannot keep it in use. */
#define KEY_OVERDUE_LIMIT (60 * SECOND)
