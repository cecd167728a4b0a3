/* The native half of `vllm-cc link`, which is its only caller. link.h draws the data path. */
#include <errno.h>
#include <grp.h>
#include <openssl/pem.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "keys.h"
#include "link.h"
#include "privileges.h"

#define REGULATOR_PRIORITY 50
/* Ahead of programs that spin, as vLLM does, yet never ahead of the regulator. */
#define DEVICE_NICENESS (-15)
/* No account has this id, so no guarded program may signal the link or change its priority. */
#define LINK_USER 65533

static int print_new_key(void) {
    return !PEM_write_PrivateKey(stdout, key_generate(), NULL, NULL, 0, NULL, NULL);
}

static int print_fingerprint(void) {
    uint8_t fingerprint[FINGERPRINT_BYTES];
    return !key_fingerprint(key_read(STDIN_FILENO), fingerprint) ||
           fwrite(fingerprint, sizeof fingerprint, 1, stdout) != 1;
}

static void stop(int signal_number) {
    (void)signal_number;
    _exit(0);
}

static void *run_device(void *link) { device_run(link); }

/* Load can drive this thread, so it does not inherit real-time priority. */
static void start_device_thread(struct link *link) {
    pthread_t thread;
    pthread_attr_t ordinary;
    pthread_attr_init(&ordinary);
    pthread_attr_setinheritsched(&ordinary, PTHREAD_EXPLICIT_SCHED);
    pthread_attr_setschedpolicy(&ordinary, SCHED_OTHER);
    pthread_attr_setschedparam(&ordinary, &(struct sched_param){0});
    int error = pthread_create(&thread, &ordinary, run_device, link);
    if (error)
        FAIL("cannot start a thread: %s", strerror(error));
}

static void raise_priority(void) {
    setpriority(PRIO_PROCESS, 0, DEVICE_NICENESS);
    /* With autogroups, niceness counts only within a session, so one of our own gets it too. */
    FILE *group = getsid(0) == getpid() ? fopen("/proc/self/autogroup", "w") : NULL;
    if (group) {
        fprintf(group, "%d", DEVICE_NICENESS);
        fclose(group);
    }
}

static void give_up_root(void) {
    /* A user namespace may not map that id. There, only the capabilities go. */
    if (setgroups(0, NULL) == 0 && setgid(LINK_USER) == 0 && setuid(LINK_USER) != 0)
        FAIL("cannot give up root: %s", strerror(errno));
    if (!drop_capabilities() || prctl(PR_SET_DUMPABLE, 0) != 0)
        FAIL("cannot drop capabilities: %s", strerror(errno));
}

static _Noreturn void serve(int count, char **words) {
    static struct link link;
    link_init(&link, count, words);
    signal(SIGTERM, stop);
    signal(SIGINT, stop);
    signal(SIGPIPE, SIG_IGN);

    /* These sharpen the timing where they are allowed, and the link works without them. */
    mlockall(MCL_CURRENT);
    prctl(PR_SET_TIMERSLACK, 1);
    raise_priority();
    struct sched_param priority = {REGULATOR_PRIORITY};
    link.realtime = sched_setscheduler(0, SCHED_FIFO, &priority) == 0;
    if (!link.realtime)
        fputs("vllm-cc link: no real-time priority (CAP_SYS_NICE), so load will show in the "
              "timing of cells\n",
              stderr);
    give_up_root();
    start_device_thread(&link);
    regulator_run(&link);
}

int main(int count, char **words) {
    const char *action = count > 1 ? words[1] : "";
    if (strcmp(action, "keygen") == 0)
        return print_new_key();
    if (strcmp(action, "fingerprint") == 0)
        return print_fingerprint();
    if (strcmp(action, "serve") == 0)
        serve(count - 2, words + 2);
    if (strcmp(action, "confine") == 0)
        confine(count - 2, words + 2);
    FAIL("this program is not meant to be run by hand; see `vllm-cc link --help`");
}
