/* The last step of `vllm-cc link run`:
 *
 *   NAMESPACE_FD HOSTS_FILE UID GID GROUPS [PATH_TO_HIDE...] -- COMMAND...
 */
#include <dirent.h>
#include <errno.h>
#include <grp.h>
#include <linux/audit.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "arguments.h"
#include "privileges.h"

#if defined(__x86_64__)
#define NATIVE_ARCH AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define NATIVE_ARCH AUDIT_ARCH_AARCH64
#else
#error "the link supports x86-64 and arm64"
#endif
#define FIRST_X32_CALL 0x40000000
#define FIXED_WORDS 5

static void require(bool done, const char *what) {
    if (!done)
        FAIL("cannot %s: %s", what, strerror(errno));
}

bool drop_capabilities(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    /* Without no_new_privs, root would get them all back at its next exec. */
    return syscall(SYS_capset, &header, none) == 0 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0;
}

static void hide(const char *path) {
    struct stat found;
    if (stat(path, &found) != 0)
        return;
    int failed = S_ISDIR(found.st_mode) ? mount("none", path, "tmpfs", MS_RDONLY, "mode=755")
                                        : mount("/dev/null", path, NULL, MS_BIND, NULL);
    if (failed)
        FAIL("cannot hide %s from the command: %s", path, strerror(errno));
}

static void become(uid_t user, gid_t group, char *list) {
    static gid_t groups[NGROUPS_MAX];
    size_t count = 0;
    if (user == geteuid())
        return;
    for (char *word; count < NGROUPS_MAX && (word = strsep(&list, ","));)
        groups[count++] = (gid_t)parse_number(word, 0, UINT32_MAX);
    require(setgroups(count, groups) == 0 && setgid(group) == 0 && setuid(user) == 0,
            "change user");
}

/* A socket opened outside the namespace keeps its way out. */
static void close_inherited_files(void) {
    DIR *folder = opendir("/proc/self/fd");
    require(folder, "list open files");
    for (struct dirent *entry; (entry = readdir(folder));) {
        int fd = atoi(entry->d_name);
        if (fd > STDERR_FILENO && fd != dirfd(folder))
            close(fd);
    }
    closedir(folder);
}

/* A vsock reaches the hypervisor from any namespace. io_uring and the 32-bit system calls could
 * open one unseen by the filter, so they go too. */
static void forbid_vsock(void) {
#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define REFUSE(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))
#define IF(test, value) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, 0, 1)
#define SKIP_UNLESS(value, count) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, count)
#define UNLESS(value) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 1, 0)
    struct sock_filter rules[] = {
        LOAD(arch),
        UNLESS(NATIVE_ARCH), REFUSE(ENOSYS),
        LOAD(nr),
        IF(BPF_JGE, FIRST_X32_CALL), REFUSE(ENOSYS),
        IF(BPF_JEQ, SYS_io_uring_setup), REFUSE(ENOSYS),
        SKIP_UNLESS(SYS_socket, 3),
        LOAD(args[0]),
        IF(BPF_JEQ, AF_VSOCK), REFUSE(EAFNOSUPPORT),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
    require(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0, "filter system calls");
}

void confine(int count, char **words) {
    int dashes = FIXED_WORDS;
    while (dashes < count && strcmp(words[dashes], "--") != 0)
        dashes++;
    if (dashes + 1 >= count)
        FAIL("wrong number of arguments");

    require(setns(parse_fd(words[0]), CLONE_NEWNET) == 0, "enter the link's namespace");
    require(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) == 0,
            "make a mount namespace");
    require(mount(words[1], "/etc/hosts", NULL, MS_BIND, NULL) == 0 || errno == ENOENT,
            "replace /etc/hosts");
    for (int i = FIXED_WORDS; i < dashes; i++)
        hide(words[i]);
    close_inherited_files();
    /* So that it cannot outrank the regulator. */
    require(setrlimit(RLIMIT_RTPRIO, &(struct rlimit){0, 0}) == 0, "forbid real-time priority");
    become((uid_t)parse_number(words[2], 0, UINT32_MAX),
           (gid_t)parse_number(words[3], 0, UINT32_MAX), words[4]);
    require(drop_capabilities(), "drop capabilities");
    forbid_vsock();

    /* Python ignores these, and the command would inherit that. */
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    char **command = words + dashes + 1;
    execvp(command[0], command);
    int error = errno;
    FAIL_WITH(error == ENOENT ? 127 : 126, "cannot run %s: %s", command[0], strerror(error));
}
