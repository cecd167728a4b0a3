// Start-up, and cuGetProcAddress, through which the runtime and most libraries find the driver.
#include "hooks.h"

#include <dlfcn.h>
#include <string.h>

#include "shared.h"

// Every form up to this CUDA version is listed in the hooks.
enum { NEWEST_KNOWN_VERSION = 13000 };

Driver driver;
static Form *forms;
static Result (*real_lookup)(const char *, void **, int, uint64_t);

void register_form(Form *form) {
    form->next = forms;
    forms = form;
}

static Result unsupported(void) { return ERROR_NOT_SUPPORTED; }

__attribute__((constructor(102))) static void start(void) {
    shared_open();
    void *library = dlopen(REAL_LIBRARY, RTLD_LAZY);
    for (Form *form = forms; form; form = form->next) form->real = dlsym(library, form->symbol);
    real_lookup = dlsym(library, "cuGetProcAddress");
#define FIND(name, parameters) driver.name = dlsym(library, #name) ?: (void *)unsupported;
    DRIVER_CALLS(FIND)
    dlerror();  // a symbol that was missing here must not look like the caller's failure
}

static Form *form_at(const void *function) {
    for (Form *form = forms; form; form = form->next)
        if (form->real == function || form->hook == function) return form;
    return NULL;
}

static Form *form_for(const char *name, int version, bool per_thread) {
    Form *best = NULL;
    for (Form *form = forms; form; form = form->next) {
        if (strcmp(form->name, name) || form->since > version) continue;
        if (form->per_thread && !per_thread) continue;
        if (!best || form->since + form->per_thread > best->since + best->per_thread) best = form;
    }
    return best;
}

// If a newer driver changed the signature, it gives the known version another function.
static bool is_known_form(const Form *form, const void *function, int version, uint64_t flags) {
    if (version <= NEWEST_KNOWN_VERSION) return true;
    int known_version = form->since > NEWEST_KNOWN_VERSION ? form->since : NEWEST_KNOWN_VERSION;
    void *known = NULL;
    return real_lookup && !real_lookup(form->name, &known, known_version, flags) &&
           known == function;
}

static void substitute(const char *name, void **function, int version, uint64_t flags) {
    if (!name || !function || !*function) return;
    Form *expected = form_for(name, version, flags & LOOKUP_PER_THREAD_STREAM);
    if (!expected) return;
    Form *form = form_at(*function);
    if (!form) {
        // A driver need not answer with the address that it exports.
        if (!is_known_form(expected, *function, version, flags)) {
            warn("the CUDA %d form of %s is unknown, and is not emulated", version, name);
            return;
        }
        form = expected;
        if (!form->real) form->real = *function;
    }
    *function = form->hook;
}

HOOK(cuGetProcAddress, cuGetProcAddress, 11030,
     (const char *name, void **function, int version, uint64_t flags), {
    Result result = real(name, function, version, flags);
    if (result == SUCCESS) substitute(name, function, version, flags);
    return result;
})

HOOK(cuGetProcAddress_v2, cuGetProcAddress, 12000,
     (const char *name, void **function, int version, uint64_t flags, int *status), {
    Result result = real(name, function, version, flags, status);
    if (result == SUCCESS) substitute(name, function, version, flags);
    return result;
})
