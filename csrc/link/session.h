/* One DTLS connection, with one set of keys. It touches no socket: datagrams go in and out. */
#pragma once

#include <openssl/ssl.h>

#include "datagram.h"
#include "protocol.h"

/* What every node of a link must agree on, and this node's side of the handshake. */
struct terms {
    size_t datagram_bytes;
    int64_t tick, rekey_after;
    SSL_CTX *tls;
    uint8_t protocol_name[64]; /* for ALPN: a length, then the text */
};

/* Completes `terms`, whose sizes and times are set. */
void terms_init(struct terms *terms, EVP_PKEY *key);

static inline size_t payload_bytes(const struct terms *terms) {
    return terms->datagram_bytes - CELL_OVERHEAD;
}

enum problem {
    PROBLEM_NONE,
    PROBLEM_NO_ANSWER,
    PROBLEM_WRONG_KEY,
    PROBLEM_OUR_KEY_REFUSED,
    PROBLEM_OTHER_RATE,
    PROBLEM_OTHER_SIZE,
    PROBLEM_OTHER_VERSION,
    PROBLEM_HANDSHAKE,
};

struct session {
    const struct terms *terms;
    const uint8_t *pinned_fingerprint;
    SSL *ssl;
    uint32_t id;
    bool established;
    enum problem failure;
    uint64_t highest_sequence; /* of the cells opened */
};

struct session *session_new(const struct terms *terms, const uint8_t *pinned_fingerprint,
                            uint32_t id, bool initiates);
void session_free(struct session *session);

void session_take_handshake(struct session *session, const struct datagram *datagram);
void session_resend_if_due(struct session *session);
/* Writes the next handshake datagram, if one is waiting. */
bool session_write_handshake(struct session *session, uint8_t *datagram);

bool session_seal(struct session *session, const uint8_t *payload, uint8_t *datagram);
bool session_open(struct session *session, const struct datagram *datagram, uint8_t *payload);
