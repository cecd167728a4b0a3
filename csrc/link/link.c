/* Sets a link up from its arguments. The config is read, and explained, by the Python side:
 *
 *   KEY_FD DEVICE_FD WIRE_FD STATUS_FD DATAGRAM_BYTES TICK_NS REKEY_NS SUBNETS
 *   then for each peer: NAME FINGERPRINT_HEX HOST PORT SUBNETS
 */
#include "link.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <string.h>

#include "arguments.h"
#include "bytes.h"
#include "keys.h"

#define OWN_WORDS 8
#define PEER_WORDS 5

/* Long enough to ride out the device thread's wait for a core, short enough for TCP. */
#define OUTGOING_RING_SPAN (40 * MILLISECOND)
#define INCOMING_RING_SPAN (200 * MILLISECOND)
#define MIN_RING_CELLS 64
#define MAX_RING_CELLS 8192

static size_t ring_cells(int64_t span, int64_t tick) {
    int64_t cells = span / tick;
    return cells < MIN_RING_CELLS ? MIN_RING_CELLS : smaller(cells, MAX_RING_CELLS);
}

static struct subnets parse_subnets(char *list) {
    struct subnets subnets = {0};
    for (char *length; (length = strsep(&list, ",")); subnets.count++) {
        const char *address = strsep(&length, "/");
        struct in_addr network;
        if (subnets.count == MAX_SUBNETS || !length || inet_pton(AF_INET, address, &network) != 1)
            FAIL("bad subnet %s", address);
        subnets.network[subnets.count] = ntohl(network.s_addr);
        subnets.mask[subnets.count] = UINT32_MAX << (32 - parse_number(length, 1, 32));
    }
    return subnets;
}

static union endpoint parse_endpoint(const char *host, const char *port) {
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
    union endpoint endpoint = {0};
    if (getaddrinfo(host, port, &hints, &found) != 0 || found->ai_addrlen > sizeof endpoint)
        FAIL("bad endpoint %s, port %s", host, port);
    memcpy(&endpoint, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return endpoint;
}

static void remote_init(struct remote *remote, const struct link *link, char **words) {
    const struct terms *terms = &link->terms;
    uint8_t fingerprint[FINGERPRINT_BYTES];
    size_t length;
    if (!OPENSSL_hexstr2buf_ex(fingerprint, sizeof fingerprint, &length, words[1], '\0') ||
        length != sizeof fingerprint)
        FAIL("bad fingerprint %s", words[1]);
    memset(remote, 0, sizeof *remote);
    remote->name = words[0];
    remote->endpoint = parse_endpoint(words[2], words[3]);
    remote->subnets = parse_subnets(words[4]);
    /* By address and not by key, so that the ends agree even when a config pins a wrong key. */
    bool initiates = link->subnets.network[0] < remote->subnets.network[0];
    peer_init(&remote->peer, terms, fingerprint, initiates,
              ring_cells(OUTGOING_RING_SPAN, terms->tick),
              ring_cells(INCOMING_RING_SPAN, terms->tick));
    remote->packer.ring = &remote->peer.outgoing;
    /* So that after a restart no fragment joins one that the peer still holds from before. */
    random_fill(&remote->packer.next_id, sizeof remote->packer.next_id);
}

void link_init(struct link *link, int count, char **words) {
    int peers = (count - OWN_WORDS) / PEER_WORDS;
    if (peers < 1 || peers > MAX_PEERS || count != OWN_WORDS + peers * PEER_WORDS)
        FAIL("wrong number of arguments");
    link->device_fd = parse_fd(words[1]);
    link->wire_fd = parse_fd(words[2]);
    link->status_fd = parse_fd(words[3]);
    link->terms.datagram_bytes = parse_number(words[4], MIN_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES);
    link->terms.tick = parse_number(words[5], MICROSECOND, SECOND);
    link->terms.rekey_after = parse_number(words[6], 1, INT64_MAX / 2);
    link->subnets = parse_subnets(words[7]);

    EVP_PKEY *key = key_read(parse_fd(words[0]));
    terms_init(&link->terms, key);
    EVP_PKEY_free(key);

    link->remote_count = peers;
    if (!(link->remotes = aligned_alloc(_Alignof(struct remote), peers * sizeof(struct remote))))
        FAIL("out of memory");
    for (int i = 0; i < peers; i++)
        remote_init(&link->remotes[i], link, words + OWN_WORDS + i * PEER_WORDS);
}
