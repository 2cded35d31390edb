// Messages quote names from files, which may hold bytes that a terminal would obey.
#pragma once

// A copy for the caller to free, or NULL if there is no memory. It has "?" for each byte that is
// not UTF-8, and for each control character but a newline or a tab.
char *cli_printable(const char *text);
