#include "io/http.h"

#include <curl/curl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/library.h"
#include "base/sizes.h"
#include "io/file.h"

// Global, as the loaded library is.
static struct {
  CURLcode (*start)(long flags);
  CURL *(*open)(void);
  CURLcode (*set)(CURL *, CURLoption, ...);
  CURLcode (*perform)(CURL *);
  CURLcode (*get)(CURL *, CURLINFO, ...);
  const char *(*describe)(CURLcode);
  void (*close)(CURL *);
} curl;

static struct {
  const void *(*sha256)(void);
  void *(*open)(void);
  int (*start)(void *, const void *kind);
  int (*add)(void *, const void *bytes, size_t size);
  int (*finish)(void *, unsigned char *digest, unsigned *size);
  void (*close)(void *);
} digest;

static char load_failure[256];

static void load_once(void) {
  const zl_symbol functions[] = {
      {"curl_global_init", &curl.start},  {"curl_easy_init", &curl.open},
      {"curl_easy_setopt", &curl.set},    {"curl_easy_perform", &curl.perform},
      {"curl_easy_getinfo", &curl.get},   {"curl_easy_strerror", &curl.describe},
      {"curl_easy_cleanup", &curl.close}, {"EVP_sha256", &digest.sha256},
      {"EVP_MD_CTX_new", &digest.open},   {"EVP_DigestInit", &digest.start},
      {"EVP_DigestUpdate", &digest.add},  {"EVP_DigestFinal", &digest.finish},
      {"EVP_MD_CTX_free", &digest.close}, {0}};
  if (zl_library_load("libcurl.so.4", functions) != ZL_OK) {
    snprintf(load_failure, sizeof load_failure, "%s", zl_message());
    return;
  }
  const CURLcode code = curl.start(CURL_GLOBAL_DEFAULT);
  if (code != CURLE_OK) snprintf(load_failure, sizeof load_failure, "%s", curl.describe(code));
}

static zl_status load(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_once);
  if (!load_failure[0]) return ZL_OK;
  return zl_fail(ZL_INVALID, "downloads need libcurl with OpenSSL: %s", load_failure);
}

typedef struct receiver {
  const zl_http_request *request;
  bool is_body;
  zl_status status;
} receiver;

static size_t deliver(char *bytes, size_t size, size_t count, void *context) {
  receiver *self = context;
  self->status = self->request->receive(self->request->context, self->is_body, bytes, size * count);
  return self->status == ZL_OK ? size * count : 0;
}

static void configure(CURL *handle, const zl_http_request *request) {
  curl.set(handle, CURLOPT_URL, request->url);
  // CURLOPT_PROTOCOLS by its number, since its replacement is missing before libcurl 7.85.
  curl.set(handle, CURLOPTTYPE_LONG + 181, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
  curl.set(handle, CURLOPT_NOBODY, (long)request->is_head);
  curl.set(handle, CURLOPT_RANGE, request->range);
  curl.set(handle, CURLOPT_USERAGENT, "zlua");
  curl.set(handle, CURLOPT_ACCEPT_ENCODING, "identity");
  curl.set(handle, CURLOPT_NOSIGNAL, 1L);
  curl.set(handle, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl.set(handle, CURLOPT_CONNECTTIMEOUT, request->timeout);
  curl.set(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl.set(handle, CURLOPT_LOW_SPEED_TIME, request->timeout);
  if (request->ca_file) curl.set(handle, CURLOPT_CAINFO, request->ca_file);
  if (request->ca_folder) curl.set(handle, CURLOPT_CAPATH, request->ca_folder);
  if (request->token) {
    curl.set(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl.set(handle, CURLOPT_XOAUTH2_BEARER, request->token);
  }
}

static bool would_repeat(CURLcode code) {
  return code == CURLE_UNSUPPORTED_PROTOCOL || code == CURLE_URL_MALFORMAT ||
         code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
}

zl_status zl_http_send(const zl_http_request *request, char redirect[ZL_URL_SIZE]) {
  if (request->token && strpbrk(request->token, "\r\n"))
    return zl_fail(ZL_INVALID, "the token has a line break in it");
  if (request->range && strpbrk(request->range, "\r\n"))
    return zl_fail(ZL_INVALID, "the range has a line break in it");
  ZL_TRY(load());
  CURL *handle = curl.open();
  if (!handle) return zl_fail(ZL_NO_MEMORY, "libcurl has no memory for a request");
  char detail[CURL_ERROR_SIZE] = "";
  receiver head = {request, false, ZL_OK}, body = {request, true, ZL_OK};
  configure(handle, request);
  curl.set(handle, CURLOPT_ERRORBUFFER, detail);
  curl.set(handle, CURLOPT_HEADERFUNCTION, deliver);
  curl.set(handle, CURLOPT_HEADERDATA, &head);
  curl.set(handle, CURLOPT_WRITEFUNCTION, deliver);
  curl.set(handle, CURLOPT_WRITEDATA, &body);

  const CURLcode code = curl.perform(handle);
  zl_status status = zl_first_failure(head.status, body.status);
  if (status == ZL_OK && code != CURLE_OK) {
    status = zl_fail(would_repeat(code) ? ZL_INVALID : ZL_IO, "%s",
                     detail[0] ? detail : curl.describe(code));
  }
  const char *target = NULL;
  curl.get(handle, CURLINFO_REDIRECT_URL, &target);
  if (snprintf(redirect, ZL_URL_SIZE, "%s", target ? target : "") >= ZL_URL_SIZE && status == ZL_OK)
    status = zl_fail(ZL_INVALID, "a redirect is past the limit of %d bytes", ZL_URL_SIZE - 1);
  curl.close(handle);
  return status;
}

typedef struct hasher {
  void *state;
  bool works;
} hasher;

static void add_to_hash(void *context, const void *bytes, int64_t count) {
  hasher *self = context;
  self->works = self->works && digest.add(self->state, bytes, count);
}

zl_status zl_path_sha256(const char *path, char text[ZL_SHA256_TEXT_SIZE]) {
  ZL_TRY(load());
  hasher self = {.state = digest.open()};
  self.works = self.state && digest.start(self.state, digest.sha256());
  const zl_status status = zl_path_scan(path, (zl_scan){64 * ZL_KIB, -1, 0, add_to_hash, &self});
  unsigned char bytes[ZL_SHA256_TEXT_SIZE / 2] = {0};
  const bool works = self.works && digest.finish(self.state, bytes, NULL);
  for (size_t i = 0; i < sizeof bytes; i++) snprintf(text + 2 * i, 3, "%02x", bytes[i]);
  digest.close(self.state);
  return works ? status : zl_fail(ZL_INVALID, "OpenSSL cannot compute the SHA-256 of %s", path);
}
