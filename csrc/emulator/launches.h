#pragma once

// Empties the cache of parameter sizes. The driver reuses the handles of unloaded functions.
void forget_functions(void);
