/* Reports the link's state: as JSON to whoever connects, and as a log line when it changes. */
#include <inttypes.h>
#include <string.h>
#include <sys/socket.h>

#include "link.h"

static const char *const PROBLEMS[] = {
    [PROBLEM_NONE] = "connecting",
    [PROBLEM_NO_ANSWER] = "no answer: is its link up, is UDP open both ways, does cell_size fit?",
    [PROBLEM_WRONG_KEY] = "it showed a key other than the public_key in this node's config",
    [PROBLEM_OUR_KEY_REFUSED] = "it refused this node's key: its config pins another",
    [PROBLEM_OTHER_RATE] = "its config has another rate",
    [PROBLEM_OTHER_SIZE] = "its config has another cell_size",
    [PROBLEM_OTHER_VERSION] = "it speaks another version of the protocol",
    [PROBLEM_HANDSHAKE] = "the handshake failed",
};

/* NULL if there is none. */
static const char *problem_of(const struct remote *remote) {
    int error = remote->send_error;
    if (remote->peer.connected)
        return NULL;
    return error ? strerror(error) : PROBLEMS[remote->peer.problem];
}

void status_log_changes(struct link *link) {
    for (size_t i = 0; i < link->remote_count; i++) {
        struct remote *remote = &link->remotes[i];
        const char *state = remote->peer.connected ? "connected" : "not connected";
        if (state != remote->logged_state && (remote->logged_state || remote->peer.connected)) {
            fprintf(stderr, "vllm-cc link: %s is %s\n", remote->name, state);
            remote->logged_state = state;
        }
    }
}

/* The config allows no character in a name that JSON would need escaped. */
static void print_remote(FILE *out, const struct remote *remote) {
    const char *problem = problem_of(remote);
    fprintf(out, "\"%s\":{\"connected\":%s,", remote->name, problem ? "false" : "true");
    fprintf(out, problem ? "\"problem\":\"%s\"" : "\"problem\":%s", problem ? problem : "null");
#define PRINT(name) fprintf(out, ",\"" #name "\":%" PRIu64, (uint64_t)remote->peer.counters.name);
    PEER_COUNTERS(PRINT)
#undef PRINT
    fputc('}', out);
}

void status_answer(const struct link *link) {
    int client = accept4(link->status_fd, NULL, NULL, SOCK_NONBLOCK);
    FILE *out = client < 0 ? NULL : fdopen(client, "w");
    if (!out) {
        close(client);
        return;
    }
    fprintf(out,
            "{\"realtime\":%s,\"cells_from_strangers\":%" PRIu64 ",\"packets_unroutable\":%" PRIu64
            ",\"peers\":{",
            link->realtime ? "true" : "false", (uint64_t)link->cells_from_strangers,
            (uint64_t)link->packets_unroutable);
    for (size_t i = 0; i < link->remote_count; i++) {
        fputs(i ? "," : "", out);
        print_remote(out, &link->remotes[i]);
    }
    fputs("}}\n", out);
    fclose(out);
}
