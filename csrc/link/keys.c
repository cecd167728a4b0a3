#include "keys.h"

#include <openssl/ec.h>
#include <openssl/pem.h>
#include <openssl/rand.h>

#include "fail.h"

EVP_PKEY *key_generate(void) {
    EVP_PKEY *key = EVP_EC_gen(KEY_CURVE);
    if (!key)
        FAIL("OpenSSL could not make a " KEY_CURVE " key");
    return key;
}

static bool is_sound(EVP_PKEY *key) {
    char curve[64];
    if (!EVP_PKEY_get_group_name(key, curve, sizeof curve, NULL) ||
        OBJ_sn2nid(curve) != EC_curve_nist2nid(KEY_CURVE))
        return false;
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new(key, NULL);
    bool halves_match = context && EVP_PKEY_check(context) == 1;
    EVP_PKEY_CTX_free(context);
    return halves_match;
}

EVP_PKEY *key_read(int fd) {
    BIO *file = BIO_new_fd(fd, BIO_CLOSE);
    /* The empty passphrase keeps OpenSSL from prompting for one. */
    EVP_PKEY *key = file ? PEM_read_bio_PrivateKey(file, NULL, NULL, "") : NULL;
    BIO_free(file);
    if (!key || !is_sound(key))
        FAIL("the key is damaged, or is not a " KEY_CURVE " private key");
    return key;
}

bool key_fingerprint(const EVP_PKEY *key, uint8_t fingerprint[FINGERPRINT_BYTES]) {
    uint8_t *der = NULL;
    int length = key ? i2d_PUBKEY(key, &der) : 0;
    bool done = length > 0 && EVP_Digest(der, length, fingerprint, NULL, EVP_sha256(), NULL);
    OPENSSL_free(der);
    return done;
}

X509 *key_certificate(EVP_PKEY *key) {
    X509 *certificate = X509_new();
    if (!certificate || !X509_set_pubkey(certificate, key) ||
        !ASN1_TIME_set(X509_getm_notBefore(certificate), 0) ||
        !ASN1_TIME_set(X509_getm_notAfter(certificate), 0) ||
        !X509_sign(certificate, key, EVP_sha256()))
        FAIL("OpenSSL could not wrap the key in a certificate");
    return certificate;
}

void random_fill(void *bytes, size_t length) {
    if (RAND_bytes(bytes, (int)length) != 1)
        FAIL("OpenSSL has no random numbers");
}
