// Parquet's columns as JSON. Nothing is freed, since the process reads one file.
#pragma once

#include <stdio.h>

#include "parquet/duckdb.h"

typedef struct column {
  const char *name;
  duck_type type; // that it is cast to, which is one of those that can be printed
  bool is_json;   // its strings hold JSON
  uint64_t count;
  struct column *children; // a struct's fields, a list's item, or a map's key and value
} column;

// Ends the process with one of the reports that main.c lists.
_Noreturn void stop(const char *word, const char *detail);

column describe(const char *name, handle type, int depth);

// In SQL.
void write_type(FILE *sql, const column *self);
void write_quoted(FILE *sql, const char *text, char quote);

// Prints one row of the fields' vectors, which `get` takes from `owner`, as an object. A null field
// is left out, since Parquet has no other way to store a key that only some rows have.
void print_object(const column *self, handle (*get)(handle, uint64_t), handle owner, uint64_t row);
