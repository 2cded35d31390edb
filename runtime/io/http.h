// Single HTTP requests through libcurl, and SHA-256 from the TLS library that comes with it.
// They are loaded on first use: linking them would cost every process about 6 MiB.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/status.h"

typedef struct zl_http_request {
  const char *url;                 // http or https
  bool is_head;                    // else a GET
  const char *token;               // a bearer token, or NULL
  const char *range;               // such as "100-", or NULL
  const char *ca_file, *ca_folder; // NULL for the system's
  long timeout;                    // seconds without a connection or a byte
  // Gets each line of the reply's head, and then the body in pieces. A failure ends the request.
  zl_status (*receive)(void *context, bool is_body, const char *bytes, size_t size);
  void *context;
} zl_http_request;

enum { ZL_URL_SIZE = 16384, ZL_SHA256_TEXT_SIZE = 65 };

// Follows no redirect: `redirect` gets its whole URL, or is empty. A failure of the network is
// ZL_IO; one that would only repeat, such as a bad certificate, is ZL_INVALID.
zl_status zl_http_send(const zl_http_request *request, char redirect[ZL_URL_SIZE]);

// A file's digest in lower-case hexadecimal.
zl_status zl_path_sha256(const char *path, char text[ZL_SHA256_TEXT_SIZE]);
