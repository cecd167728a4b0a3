#pragma once

#include <stdbool.h>

/* Gives up every capability, for this process and for all that it starts. */
bool drop_capabilities(void);
/* Runs a command inside the link's namespace, with no way back out of it. */
_Noreturn void confine(int count, char **words);
