// The small text files in which the kernel shows its numbers.
#pragma once

#include <stdint.h>

// Reads the numbers that follow `label` at the start of a line of folder/name, and returns the one
// at `index`. It is negative if the file or the line is missing, or has a word such as "max" there.
int64_t zl_setting_read(const char *folder, const char *name, const char *label, int index);
