/* What the stand-in for libibverbs offers to a benchmark. */
#pragma once
#include <stddef.h>

/* Sees every packet that arrives, if set. */
extern void (*standin_tap)(const char *bytes, size_t length);
