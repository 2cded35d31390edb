// usage: zlua_parquet BYTES [COLUMN...] < FILE
//
// Prints a Parquet file as JSON Lines, with DuckDB, in at most that much memory of its own. It is a
// process apart because only so can DuckDB be held to a budget, give all its memory back, bring its
// own C++ library, and fail on a damaged file without taking a rank with it. It never sees the
// file's name. lua/zlua/data/parquet.lua is its one caller.
//
// Columns that are not named, in any letter case, are not read. After the rows comes a zero byte,
// and then one of:
//   done PEAK      the resident bytes that it took
//   memory GUESS   it ran out; that many bytes should do, or 0 if it does not know
//   library TEXT   DuckDB cannot be loaded or started
//   damaged TEXT
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/library.h"
#include "base/process.h"
#include "parquet/columns.h"

#define INPUT "'/dev/stdin'"
#define TABLE "read_parquet(" INPUT ", hive_partitioning = false)"

// A chunk's pages, their compressed form, and vectors that grow by doubling.
enum { COST_OF_BYTE = 3, COST_OF_VALUE = 64 };

struct duck_functions duck;
static handle connection;
static column table = {.type = DUCK_STRUCT};
static int64_t row_group_cost;

_Noreturn void stop(const char *word, const char *detail) {
  printf("%c%s %.300s", 0, word, detail);
  fflush(stdout);
  _exit(0);
}

static _Noreturn void stop_with_number(const char *word, int64_t number) {
  char digits[24];
  snprintf(digits, sizeof digits, "%" PRId64, number);
  stop(word, digits);
}

static _Noreturn void fail(const char *word, const char *error) {
  if (errno == ENOMEM || !error || strstr(error, "Out of Memory") || strstr(error, "bad_alloc"))
    stop_with_number("memory", row_group_cost);
  stop(word, error);
}

// Not all of DuckDB survives a failed allocation.
static void report_crash(int number) {
  static const char starved[] = "\0memory 0", crashed[] = "\0damaged it crashed";
  const bool is_starved = errno == ENOMEM; // NOLINT(bugprone-signal-handler)
  const ssize_t count = is_starved ? write(STDOUT_FILENO, starved, sizeof starved - 1)
                                   : write(STDOUT_FILENO, crashed, sizeof crashed - 1);
  _exit(count < 0 ? number : 0);
}

static duck_result query(const char *sql, const char *failure) {
  duck_result result = {0};
  if (duck.query(connection, sql, &result)) fail(failure, duck.result_error(&result));
  return result;
}

static void start_duckdb(void) {
#define DUCK_SYMBOL(result, name, ...) {"duckdb_" #name, &duck.name},
  const zl_symbol symbols[] = {DUCK_FUNCTIONS(DUCK_SYMBOL){0}};
  if (zl_library_load("libduckdb.so", symbols) != ZL_OK) stop("library", zl_message());
  handle config, database;
  char *error = "it does not start";
  if (duck.create_config(&config) || duck.set_config(config, "threads", "1") ||
      duck.set_config(config, "autoinstall_known_extensions", "false") ||
      duck.set_config(config, "autoload_known_extensions", "false") ||
      duck.open_ext(NULL, &database, config, &error) || duck.connect(database, &connection))
    fail("library", error);
  query(
      "SET temp_directory = ''; SET enable_external_file_cache = false;"
      "SET allowed_paths = [" INPUT "]; SET enable_external_access = false",
      "library");
}

static void print_rows(handle info, handle input, handle output) {
  (void)info;
  const uint64_t count = duck.data_chunk_get_size(input);
  for (uint64_t row = 0; row < count; row++) {
    print_object(&table, duck.data_chunk_get_vector, input, row);
    if (putchar_unlocked('\n') == EOF || ferror(stdout)) _exit(1);
  }
  memset(duck.vector_get_data(output), 0, count * sizeof(bool));
}

// A function sees each chunk in place, while a streamed result would be a copy of it.
static void add_print_rows(void) {
  handle function = duck.create_scalar_function();
  duck.scalar_function_set_name(function, "print_rows");
  duck.scalar_function_set_varargs(function, duck.create_logical_type(DUCK_ANY));
  duck.scalar_function_set_return_type(function, duck.create_logical_type(DUCK_BOOLEAN));
  duck.scalar_function_set_special_handling(function);
  duck.scalar_function_set_volatile(function);
  duck.scalar_function_set_function(function, print_rows);
  if (duck.register_scalar_function(connection, function)) stop("library", "it takes no function");
}

// A * among the wanted names stands for all the others.
static const char *spelling(char **wanted, const char *name) {
  const char *found = NULL;
  for (; *wanted; wanted++) {
    if (strcmp(*wanted, name) == 0) return *wanted;
    if (strcasecmp(*wanted, name) == 0) found = *wanted;
    if (!found && strcmp(*wanted, "*") == 0) found = name;
  }
  return found;
}

// With no wanted column a row has all the names and no values, so that its refusal can list them.
static void choose_columns(char **wanted, FILE *values, FILE *names) {
  duck_result schema = query("FROM " TABLE " LIMIT 0", "damaged");
  const uint64_t count = duck.column_count(&schema);
  table.children = calloc(count + 1, sizeof *table.children);
  if (!table.children) stop("memory", "0");
  for (uint64_t i = 0; i < count; i++) {
    const char *stored = duck.column_name(&schema, i);
    const char *name = *wanted ? spelling(wanted, stored) : stored;
    if (!name) continue;
    column *chosen = &table.children[table.count++];
    *chosen = describe(name, duck.column_logical_type(&schema, i), 1);
    fprintf(values, "%s#%" PRIu64 "::", table.count > 1 ? ", " : "", i + 1);
    write_type(values, chosen);
    write_quoted(names, stored, '\'');
    fputs(", ", names);
  }
  for (const bool has_none = table.count == 0; has_none && table.count < count; table.count++) {
    table.children[table.count] =
        (column){.name = duck.column_name(&schema, table.count), .type = DUCK_BOOLEAN};
    fputs(table.count > 0 ? ", true" : "true", values);
  }
}

static void measure_row_groups(const char *names) {
  char *sql;
  if (asprintf(&sql,
               "SELECT least(coalesce(max(cost), 0), 1e15)::BIGINT FROM ("
               "SELECT sum(%d * total_uncompressed_size::DOUBLE + %d * num_values::DOUBLE) AS cost "
               "FROM parquet_metadata(" INPUT ") WHERE split_part(path_in_schema, ', ', 1) "
               "IN (%sNULL) GROUP BY row_group_id)",
               COST_OF_BYTE, COST_OF_VALUE, names) < 0)
    stop("memory", "0");
  handle chunk = duck.fetch_chunk(query(sql, "damaged"));
  if (!chunk) stop("memory", "0");
  row_group_cost = *(const int64_t *)duck.vector_get_data(duck.data_chunk_get_vector(chunk, 0));
}

int main(int count, char **arguments) {
  if (count < 2) {
    fputs("zlua runs this program to read Parquet files.\n", stderr);
    return 2;
  }
  const rlim_t bytes = strtoull(arguments[1], NULL, 10);
  setrlimit(RLIMIT_DATA, &(struct rlimit){bytes, bytes});
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  signal(SIGABRT, report_crash);
  signal(SIGSEGV, report_crash);
  start_duckdb();
  add_print_rows();

  char *sql, *names;
  size_t sql_size, names_size;
  FILE *to_sql = open_memstream(&sql, &sql_size), *to_names = open_memstream(&names, &names_size);
  if (!to_sql || !to_names) stop("memory", "0");
  fputs("SELECT count(print_rows(", to_sql);
  choose_columns(arguments + 2, to_sql, to_names);
  fputs(")) FROM " TABLE, to_sql);
  if (fclose(to_sql) || fclose(to_names)) stop("memory", "0");
  measure_row_groups(names);
  query(sql, "damaged");
  stop_with_number("done", zl_peak_resident_bytes());
}
