#include "cli/link.h"

#include <err.h>
#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "cli/signals.h"

#define ADDRESS_VARIABLE "ZLUA_LAUNCHER"

enum { FILE_COUNT = 3 };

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

void cli_link_welcome(int link) {
  parcel sent;
  int *files = wrap(&sent);
  for (int i = 0; i < FILE_COUNT; i++) files[i] = i;
  sendmsg(link, &sent.message, MSG_NOSIGNAL); // if it fails, so does the rank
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
  for (int i = 0; i < FILE_COUNT; i++) {
    if (i != STDIN_FILENO || takes_input) dup2(files[i], i);
    close(files[i]);
  }
  signal(SIGTTOU, SIG_IGN); // to the terminal, a rank is a background job
  cli_signals_follow(find_peer(link));
  close(link);
}
