/* A node's long-term key, and the fingerprint by which its peers pin it. */
#pragma once

#include <openssl/x509.h>
#include <stdbool.h>

#include "protocol.h"

EVP_PKEY *key_generate(void);
EVP_PKEY *key_read(int fd);
/* SHA-256 of the public key's DER form. */
bool key_fingerprint(const EVP_PKEY *key, uint8_t fingerprint[FINGERPRINT_BYTES]);
/* DTLS 1.2 carries a key only inside a certificate. Peers read nothing else in it. */
X509 *key_certificate(EVP_PKEY *key);
void random_fill(void *bytes, size_t length);
