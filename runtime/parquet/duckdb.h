// The part of DuckDB's stable C API that the reader uses. Its header is not needed to build zlua.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Each of DuckDB's handles is a pointer to a struct of its own.
typedef void *handle;

typedef struct duck_result {
  uint64_t deprecated[5];
  void *internal;
} duck_result;

typedef struct duck_string {
  uint32_t size;
  char start[4]; // a short string goes on in place of the pointer
  const char *pointer;
} duck_string;
enum { DUCK_LONGEST_INLINE = 12 };

typedef struct duck_list {
  uint64_t offset, length;
} duck_list;

typedef enum duck_type {
  DUCK_BOOLEAN = 1,
  DUCK_INTEGER = 4,
  DUCK_BIGINT = 5,
  DUCK_UBIGINT = 9, // the other integers are between DUCK_BOOLEAN and this
  DUCK_FLOAT = 10,
  DUCK_DOUBLE = 11,
  DUCK_VARCHAR = 17,
  DUCK_BLOB = 18,
  DUCK_DECIMAL = 19,
  DUCK_LIST = 24,
  DUCK_STRUCT = 25,
  DUCK_MAP = 26,
  DUCK_ANY = 34,
} duck_type;

typedef void duck_scalar(handle info, handle input, handle output);

// Those that return an int return 0 for success.
#define DUCK_FUNCTIONS(X)                                      \
  X(int, create_config, handle *)                              \
  X(int, set_config, handle, const char *, const char *)       \
  X(int, open_ext, const char *, handle *, handle, char **)    \
  X(int, connect, handle, handle *)                            \
  X(int, query, handle, const char *, duck_result *)           \
  X(const char *, result_error, duck_result *)                 \
  X(uint64_t, column_count, duck_result *)                     \
  X(const char *, column_name, duck_result *, uint64_t)        \
  X(handle, column_logical_type, duck_result *, uint64_t)      \
  X(handle, create_logical_type, duck_type)                    \
  X(duck_type, get_type_id, handle)                            \
  X(char *, logical_type_get_alias, handle)                    \
  X(handle, list_type_child_type, handle)                      \
  X(handle, map_type_value_type, handle)                       \
  X(uint64_t, struct_type_child_count, handle)                 \
  X(char *, struct_type_child_name, handle, uint64_t)          \
  X(handle, struct_type_child_type, handle, uint64_t)          \
  X(handle, create_scalar_function, void)                      \
  X(void, scalar_function_set_name, handle, const char *)      \
  X(void, scalar_function_set_varargs, handle, handle)         \
  X(void, scalar_function_set_return_type, handle, handle)     \
  X(void, scalar_function_set_special_handling, handle)        \
  X(void, scalar_function_set_volatile, handle)                \
  X(void, scalar_function_set_function, handle, duck_scalar *) \
  X(int, register_scalar_function, handle, handle)             \
  X(handle, fetch_chunk, duck_result)                          \
  X(uint64_t, data_chunk_get_size, handle)                     \
  X(handle, data_chunk_get_vector, handle, uint64_t)           \
  X(void *, vector_get_data, handle)                           \
  X(uint64_t *, vector_get_validity, handle)                   \
  X(handle, list_vector_get_child, handle)                     \
  X(handle, struct_vector_get_child, handle, uint64_t)

#define DUCK_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
extern struct duck_functions { DUCK_FUNCTIONS(DUCK_MEMBER) } duck;
