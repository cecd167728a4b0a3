/* Ends the program with a message for the user. */
#pragma once

#include <stdio.h>
#include <unistd.h>

#define FAIL_WITH(status, format, ...)                                                             \
    do {                                                                                           \
        fprintf(stderr, "vllm-cc link: " format "\n", ##__VA_ARGS__);                              \
        _exit(status);                                                                             \
    } while (0)

#define FAIL(...) FAIL_WITH(2, __VA_ARGS__)
