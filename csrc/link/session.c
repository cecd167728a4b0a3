#include "session.h"

#include <inttypes.h>
#include <openssl/err.h>
#include <string.h>

#include "bytes.h"
#include "fail.h"
#include "keys.h"

/* Replaces chain building. OpenSSL still checks that the peer holds the private half. */
static int verify_pinned_key(X509_STORE_CTX *store, void *unused) {
    (void)unused;
    SSL *ssl = X509_STORE_CTX_get_ex_data(store, SSL_get_ex_data_X509_STORE_CTX_idx());
    const struct session *session = SSL_get_app_data(ssl);
    uint8_t shown[FINGERPRINT_BYTES];
    if (key_fingerprint(X509_get0_pubkey(X509_STORE_CTX_get0_cert(store)), shown) &&
        CRYPTO_memcmp(shown, session->pinned_fingerprint, sizeof shown) == 0)
        return 1;
    X509_STORE_CTX_set_error(store, X509_V_ERR_CERT_REJECTED);
    return 0;
}

static int require_same_terms(SSL *ssl, const uint8_t **chosen, uint8_t *chosen_length,
                              const uint8_t *offered, unsigned offered_length, void *terms) {
    (void)ssl;
    const uint8_t *ours = ((const struct terms *)terms)->protocol_name;
    if (offered_length != ours[0] + 1u || memcmp(offered, ours, offered_length) != 0)
        return SSL_TLSEXT_ERR_ALERT_FATAL;
    *chosen = ours + 1;
    *chosen_length = ours[0];
    return SSL_TLSEXT_ERR_OK;
}

void terms_init(struct terms *terms, EVP_PKEY *key) {
    uint8_t *name = terms->protocol_name;
    name[0] = (uint8_t)snprintf((char *)name + 1, sizeof terms->protocol_name - 1,
                                "vllm-cc-link/%d/%zu/%" PRId64, PROTOCOL_VERSION,
                                terms->datagram_bytes, terms->tick);
    X509 *certificate = key_certificate(key);
    SSL_CTX *tls = terms->tls = SSL_CTX_new(DTLS_method());
    if (!tls || !SSL_CTX_set_min_proto_version(tls, DTLS1_2_VERSION) ||
        !SSL_CTX_set_max_proto_version(tls, DTLS1_2_VERSION) ||
        !SSL_CTX_set_cipher_list(tls, CIPHER_SUITE) || !SSL_CTX_set1_groups_list(tls, KEY_CURVE) ||
        !SSL_CTX_use_certificate(tls, certificate) || !SSL_CTX_use_PrivateKey(tls, key) ||
        SSL_CTX_set_alpn_protos(tls, name, name[0] + 1u) != 0)
        FAIL("this OpenSSL does not offer DTLS 1.2 with " CIPHER_SUITE);
    X509_free(certificate);
    /* No resumption: each handshake proves both keys again, and shares no secret with the last. */
    SSL_CTX_set_options(tls, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_QUERY_MTU);
    SSL_CTX_set_session_cache_mode(tls, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(tls, SSL_MODE_NO_AUTO_CHAIN);
    SSL_CTX_set_verify(tls, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    SSL_CTX_set_cert_verify_callback(tls, verify_pinned_key, NULL);
    SSL_CTX_set_alpn_select_cb(tls, require_same_terms, terms);
}

static enum problem explain(unsigned long error) {
    switch (ERR_GET_REASON(error)) {
    case SSL_R_CERTIFICATE_VERIFY_FAILED:
        return PROBLEM_WRONG_KEY;
    case SSL_R_SSLV3_ALERT_BAD_CERTIFICATE:
        return PROBLEM_OUR_KEY_REFUSED;
    case SSL_R_NO_APPLICATION_PROTOCOL:
    case SSL_AD_REASON_OFFSET + SSL_AD_NO_APPLICATION_PROTOCOL:
        return PROBLEM_OTHER_RATE;
    default:
        return PROBLEM_HANDSHAKE;
    }
}

static void check_result(struct session *session, int result) {
    if (result > 0)
        return;
    if (SSL_get_error(session->ssl, result) != SSL_ERROR_WANT_READ)
        session->failure = explain(ERR_peek_last_error());
    ERR_clear_error();
}

static void continue_handshake(struct session *session) {
    if (session->established) {
        /* Reading is how OpenSSL notices that its last flight was lost, and repeats it. */
        uint8_t discarded[MAX_DATAGRAM_BYTES];
        check_result(session, SSL_read(session->ssl, discarded, sizeof discarded));
    } else {
        int result = SSL_do_handshake(session->ssl);
        session->established = result == 1;
        check_result(session, result);
    }
}

static unsigned resend_microseconds(SSL *ssl, unsigned last) {
    (void)last;
    const struct session *session = SSL_get_app_data(ssl);
    return (unsigned)((HANDSHAKE_RESEND_AFTER + 4 * session->terms->tick) / MICROSECOND);
}

struct session *session_new(const struct terms *terms, const uint8_t *pinned_fingerprint,
                            uint32_t id, bool initiates) {
    struct session *session = malloc(sizeof *session);
    SSL *ssl = SSL_new(terms->tls);
    BIO *incoming = BIO_new(BIO_s_mem()), *outgoing = BIO_new(BIO_s_mem());
    if (!session || !ssl || !incoming || !outgoing)
        FAIL("out of memory");
    *session = (struct session){
        .terms = terms, .pinned_fingerprint = pinned_fingerprint, .ssl = ssl, .id = id};
    SSL_set_bio(ssl, incoming, outgoing);
    SSL_set_app_data(ssl, session);
    SSL_set_mtu(ssl, (long)(terms->datagram_bytes - HANDSHAKE_OVERHEAD));
    DTLS_set_timer_cb(ssl, resend_microseconds);
    if (initiates) {
        SSL_set_connect_state(ssl);
        continue_handshake(session);
    } else {
        SSL_set_accept_state(ssl);
    }
    return session;
}

void session_free(struct session *session) {
    if (session)
        SSL_free(session->ssl);
    free(session);
}

static void feed(struct session *session, const struct datagram *datagram) {
    BIO *incoming = SSL_get_rbio(session->ssl);
    /* A memory BIO keeps no boundaries, so it must never hold two datagrams. */
    if (BIO_ctrl_pending(incoming) > 0)
        (void)BIO_reset(incoming);
    BIO_write(incoming, datagram->records, (int)datagram->records_bytes);
}

void session_take_handshake(struct session *session, const struct datagram *datagram) {
    if (session->failure ||
        BIO_ctrl_pending(SSL_get_wbio(session->ssl)) > HANDSHAKE_MAX_BACKLOG_BYTES)
        return;
    feed(session, datagram);
    continue_handshake(session);
}

void session_resend_if_due(struct session *session) {
    if (!session->failure && !session->established && DTLSv1_handle_timeout(session->ssl) < 0) {
        session->failure = PROBLEM_NO_ANSWER;
        ERR_clear_error();
    }
}

bool session_write_handshake(struct session *session, uint8_t *datagram) {
    BIO *outgoing = SSL_get_wbio(session->ssl);
    char *waiting;
    size_t waiting_bytes = (size_t)BIO_get_mem_data(outgoing, &waiting);
    size_t room = session->terms->datagram_bytes - HANDSHAKE_OVERHEAD, taken = 0;
    while (taken + RECORD_HEADER_BYTES <= waiting_bytes) {
        size_t record =
            RECORD_HEADER_BYTES + load_number((uint8_t *)waiting + taken + RECORD_LENGTH_AT, 2);
        if (taken + record > room)
            break;
        taken += record;
    }
    if (taken == 0)
        return false;
    datagram_write_header(datagram, KIND_HANDSHAKE, session->id);
    store_number(datagram + HEADER_BYTES, 2, taken);
    memset(datagram + HANDSHAKE_OVERHEAD, 0, room);
    return BIO_read(outgoing, datagram + HANDSHAKE_OVERHEAD, (int)taken) == (int)taken;
}

bool session_seal(struct session *session, const uint8_t *payload, uint8_t *datagram) {
    BIO *outgoing = SSL_get_wbio(session->ssl);
    int record_bytes = (int)(session->terms->datagram_bytes - HEADER_BYTES);
    /* Only a repeat of the handshake can be waiting, and the peer has finished that. */
    if (BIO_ctrl_pending(outgoing) > 0)
        (void)BIO_reset(outgoing);
    check_result(session, SSL_write(session->ssl, payload, (int)payload_bytes(session->terms)));
    datagram_write_header(datagram, KIND_CELL, session->id);
    return BIO_read(outgoing, datagram + HEADER_BYTES, record_bytes) == record_bytes;
}

bool session_open(struct session *session, const struct datagram *datagram, uint8_t *payload) {
    if (!session->established || session->failure)
        return false;
    int expected = (int)payload_bytes(session->terms);
    feed(session, datagram);
    int result = SSL_read(session->ssl, payload, expected);
    check_result(session, result);
    return result == expected;
}
