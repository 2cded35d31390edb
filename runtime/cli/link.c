#include "cli/link.h"

#include <err.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "cli/signals.h"

#define ADDRESS_VARIABLE "ZLUA_LAUNCHER"

enum { FILE_COUNT = 3 };

static int terminal_link = -1; // in a rank whose launcher reads for it

// A message of one byte that carries the standard files.
typedef struct parcel {
  struct msghdr message;
  struct iovec data;
  char byte;
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(FILE_COUNT * sizeof(int))];
} parcel;

// Returns where the descriptors go.
static int *wrap(parcel *self) {
  *self = (parcel){.data = {&self->byte, 1}};
  self->message = (struct msghdr){.msg_iov = &self->data,
                                  .msg_iovlen = 1,
                                  .msg_control = self->control,
                                  .msg_controllen = sizeof self->control};
  struct cmsghdr *header = CMSG_FIRSTHDR(&self->message);
  *header = (struct cmsghdr){CMSG_LEN(FILE_COUNT * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  return (int *)CMSG_DATA(header);
}

// Returns the process at the other end, or 0 if it is another user's.
static pid_t find_peer(int link) {
  struct ucred peer;
  socklen_t size = sizeof peer;
  bool is_known = getsockopt(link, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  return is_known && peer.uid == geteuid() ? peer.pid : 0;
}

static bool send_all(int link, const char *bytes, size_t size) {
  for (ssize_t sent; size > 0; bytes += sent, size -= (size_t)sent) {
    sent = send(link, bytes, size, MSG_NOSIGNAL);
    if (sent < 0) return false;
  }
  return true;
}

static bool receive_all(int link, char *bytes, size_t size) {
  for (ssize_t received; size > 0; bytes += received, size -= (size_t)received) {
    received = recv(link, bytes, size, 0);
    if (received <= 0) return false;
  }
  return true;
}

// A failure shows at the next receive.
static void send_text(int link, int kind, const char *bytes, size_t size) {
  size_t header[] = {(size_t)kind, size};
  if (send_all(link, (char *)header, sizeof header)) send_all(link, bytes, size);
}

static cli_text receive_text(int link) {
  size_t header[2];
  char *bytes = receive_all(link, (char *)header, sizeof header) ? calloc(header[1] + 1, 1) : NULL;
  if (bytes && receive_all(link, bytes, header[1])) return (cli_text){header[0], header[1], bytes};
  free(bytes);
  return (cli_text){CLI_END, 0, NULL};
}

int cli_link_listen(void) {
  // Given no name, the kernel makes one up, outside the file system: nothing is left to remove.
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  socklen_t size = sizeof address;
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address.sun_family) != 0 ||
      listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, (struct sockaddr *)&address, &size) != 0) {
    err(EXIT_FAILURE, "-n cannot make a socket for its ranks");
  }
  setenv(ADDRESS_VARIABLE, address.sun_path + 1, 1);
  return listener;
}

int cli_link_accept(int listener, pid_t *rank) {
  for (;;) {
    int link = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (link < 0) err(EXIT_FAILURE, "-n cannot hear its ranks");
    *rank = find_peer(link);
    if (*rank) return link;
    close(link);
  }
}

bool cli_link_welcome(int link) {
  parcel sent;
  int *files = wrap(&sent);
  for (int i = 0; i < FILE_COUNT; i++) files[i] = i;
  sendmsg(link, &sent.message, MSG_NOSIGNAL); // if it fails, so does the rank
  char needs_serving;
  return receive_all(link, &needs_serving, 1) && needs_serving;
}

static char *ask_to_complete(void *context, const char *before) {
  int link = *(int *)context;
  send_text(link, CLI_COMPLETE, before, strlen(before));
  return receive_text(link).bytes;
}

void cli_link_serve(int link) {
  for (cli_text request; (request = receive_text(link)).bytes; free(request.bytes)) {
    if (request.kind == CLI_PROMPT) {
      cli_text line = cli_editor_read(request.bytes, ask_to_complete, &link);
      fflush(stdout);
      send_text(link, line.kind, line.bytes, line.size);
      free(line.bytes);
    } else {
      char typed[BUFSIZ];
      size_t most = strtoul(request.bytes, NULL, 10);
      ssize_t size = read(STDIN_FILENO, typed, most < sizeof typed ? most : sizeof typed);
      send_text(link, CLI_LINE, typed, size < 0 ? 0 : (size_t)size);
    }
  }
}

static ssize_t read_terminal(void *cookie, char *buffer, size_t most) {
  (void)cookie;
  char request[32];
  send_text(terminal_link, CLI_READ, request, (size_t)sprintf(request, "%zu", most));
  cli_text typed = receive_text(terminal_link);
  if (typed.bytes) memcpy(buffer, typed.bytes, typed.size);
  free(typed.bytes);
  return (ssize_t)typed.size;
}

cli_text cli_link_read_line(const char *prompt, cli_completer *complete, void *context) {
  fflush(stdout);
  if (terminal_link < 0) return cli_editor_read(prompt, complete, context);
  send_text(terminal_link, CLI_PROMPT, prompt, strlen(prompt));
  for (;;) {
    cli_text reply = receive_text(terminal_link);
    if (reply.kind != CLI_COMPLETE) return reply;
    char *answer = complete(context, reply.bytes);
    send_text(terminal_link, CLI_COMPLETE, answer, answer ? strlen(answer) : 0);
    free(answer);
    free(reply.bytes);
  }
}

const char *cli_link_take_address(void) {
  const char *address = getenv(ADDRESS_VARIABLE); // an inherited string outlives unsetenv
  unsetenv(ADDRESS_VARIABLE);
  return address;
}

void cli_link_join(const char *launcher, bool takes_input) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  size_t length = strnlen(launcher, sizeof address.sun_path - 1);
  memcpy(address.sun_path + 1, launcher, length);
  socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
  parcel received;
  int *files = wrap(&received);
  int link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (link < 0 || connect(link, (struct sockaddr *)&address, size) != 0 ||
      recvmsg(link, &received.message, 0) != 1) {
    err(EXIT_FAILURE, "a rank cannot reach the zlua -n that started it");
  }
  char needs_serving = (char)(takes_input && isatty(files[STDIN_FILENO]));
  for (int i = 0; i < FILE_COUNT; i++) {
    if (i != STDIN_FILENO || (takes_input && !needs_serving)) dup2(files[i], i);
    close(files[i]);
  }
  signal(SIGTTOU, SIG_IGN); // to the terminal, a rank is a background job
  cli_signals_follow(find_peer(link));
  send_all(link, &needs_serving, 1);
  if (needs_serving) {
    terminal_link = link;
    stdin = fopencookie(NULL, "r", (cookie_io_functions_t){.read = read_terminal});
    if (!stdin) errx(EXIT_FAILURE, "out of memory");
  } else {
    close(link);
  }
}
