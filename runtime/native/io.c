// The file-system calls that Lua lacks.
#include "native/io.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/cgroups.h"
#include "base/fault.h"
#include "base/topology.h"
#include "io/digest.h"
#include "io/file.h"

int zl_return_failure(lua_State *L, zl_status status) {
  if (status != ZL_INVALID && status != ZL_IO) zl_raise_if(L, status);
  char message[ZL_MESSAGE_SIZE]; // a finalizer may replace it while the string is made
  snprintf(message, sizeof message, "%s", zl_message());
  lua_pushnil(L);
  lua_pushstring(L, message);
  return 2;
}

const char *zl_path_argument(lua_State *L, int index, const char *caller) {
  const char *path = zl_string_argument(L, index, caller, "the path");
  if (strlen(path) != lua_objlen(L, index)) zl_error(L, "%s: the path has a NUL in it", caller);
  return path;
}

int zl_return_status(lua_State *L, zl_status status) {
  if (status != ZL_OK) return zl_return_failure(L, status);
  lua_pushboolean(L, true);
  return 1;
}

// Returns "folder" or "file", a name that all links to it share, and one that a write changes.
static int path_kind(lua_State *L) {
  zl_look(L);
  const char *path = zl_path_argument(L, 1, "path_kind");
  struct stat about;
  if (stat(path, &about) != 0) return zl_return_failure(L, zl_path_fail("read", path));
  char identity[48];
  snprintf(identity, sizeof identity, "%llx:%llx", (unsigned long long)about.st_dev,
           (unsigned long long)about.st_ino);
  lua_pushstring(L, S_ISDIR(about.st_mode) ? "folder" : "file");
  lua_pushstring(L, identity);
  lua_pushfstring(L, "%s %f %f %d", identity, (double)about.st_size, (double)about.st_mtim.tv_sec,
                  (int)about.st_mtim.tv_nsec);
  return 3;
}

// Returns its bytes, and when it was last written.
static int path_usage(lua_State *L) {
  zl_look(L);
  const char *path = zl_path_argument(L, 1, "path_usage");
  struct stat about;
  if (stat(path, &about) != 0) return zl_return_failure(L, zl_path_fail("read", path));
  lua_pushnumber(L, (double)about.st_size);
  lua_pushnumber(L, (double)about.st_mtim.tv_sec + (double)about.st_mtim.tv_nsec * 1e-9);
  return 2;
}

static void close_folder(void *folder) {
  closedir(folder);
}

static const zl_type folder_type = {"zlua.Folder", close_folder};

static int list_folder(lua_State *L) {
  zl_look(L);
  const char *path = zl_path_argument(L, 1, "list_folder");
  zl_handle *folder = zl_push_handle(L, &folder_type);
  lua_newtable(L);
  folder->object = opendir(path);
  if (!folder->object) return zl_return_failure(L, zl_path_fail("read", path));
  for (int count = 1;; count++) {
    errno = 0;
    const struct dirent *entry = readdir(folder->object);
    if (!entry) break;
    lua_pushstring(L, entry->d_name);
    lua_rawseti(L, -2, count);
  }
  const zl_status status = errno ? zl_path_fail("read", path) : ZL_OK;
  zl_release_now(folder);
  return status == ZL_OK ? 1 : zl_return_failure(L, status);
}

static int make_folder(lua_State *L) {
  zl_look(L);
  const char *path = zl_path_argument(L, 1, "make_folder");
  return zl_return_status(L,
                          mkdir(path, 0777) == 0 ? ZL_OK : zl_path_fail("make the folder", path));
}

static int make_symlink(lua_State *L) {
  zl_look(L);
  const char *target = zl_path_argument(L, 1, "make_symlink");
  const char *path = zl_path_argument(L, 2, "make_symlink");
  return zl_return_status(L,
                          symlink(target, path) == 0 ? ZL_OK : zl_path_fail("make the link", path));
}

static int sync_path(lua_State *L) {
  zl_look(L);
  return zl_return_status(L, zl_path_sync(zl_path_argument(L, 1, "sync_path")));
}

static int rename_path(lua_State *L) {
  zl_look(L);
  const char *from = zl_path_argument(L, 1, "rename");
  return zl_return_status(L, zl_path_rename(from, zl_path_argument(L, 2, "rename")));
}

// checksum(path, samples or nil) returns 16 hex digits.
static int checksum(lua_State *L) {
  zl_look(L);
  uint64_t sum = 0;
  const zl_status status =
      zl_path_checksum(zl_path_argument(L, 1, "checksum"), luaL_optinteger(L, 2, 0), &sum);
  if (status != ZL_OK) return zl_return_failure(L, status);
  char digits[17];
  snprintf(digits, sizeof digits, "%016llx", (unsigned long long)sum);
  lua_pushstring(L, digits);
  return 1;
}

// Closing the file drops its lock, and so does the end of the process.
static void release_lock(void *file) {
  zl_file_release(file);
}

static const zl_type lock_type = {"zlua.FileLock", release_lock};

static int unlock(lua_State *L) {
  zl_look(L);
  zl_release_now(luaL_checkudata(L, 1, lock_type.name));
  return 0;
}

// lock_file(path, wait, shared)
static int lock_file(lua_State *L) {
  zl_enter(L); // which releases the locks that have been collected
  const char *path = zl_path_argument(L, 1, "lock_file");
  const bool wait = lua_toboolean(L, 2), shared = lua_toboolean(L, 3);
  zl_handle *lock = zl_push_handle(L, &lock_type);
  zl_file *file = NULL;
  zl_lock_obstacle obstacle;
  const zl_status status = zl_file_lock(path, wait, shared, &file, &obstacle);
  lock->object = file;
  if (status == ZL_OK) return 1;
  const int count =
      zl_return_failure(L, obstacle == ZL_LOCK_BUSY ? zl_fail(ZL_IO, "busy") : status);
  if (obstacle != ZL_LOCK_UNSUPPORTED) return count;
  lua_pushboolean(L, true);
  return count + 1;
}

// cgroup_limits(root)
static int cgroup_limits(lua_State *L) {
  const char *root = zl_path_argument(L, 1, "cgroup_limits");
  lua_pushnumber(L, (double)zl_cgroup_free_bytes(root));
  lua_pushnumber(L, (double)zl_cgroup_cores(root));
  return 2;
}

// thread_homes(root, cores, sharer, sharers, threads) returns a list of cores for each thread.
static int thread_homes(lua_State *L) {
  const char *name = "thread_homes";
  const char *root = zl_path_argument(L, 1, name);
  const int cores = (int)zl_bounded_argument(L, 2, 1, CPU_SETSIZE, name, "cores");
  zl_seats seats = {.sharers = (int)zl_bounded_argument(L, 4, 1, CPU_SETSIZE, name, "sharers")};
  seats.sharer = (int)zl_bounded_argument(L, 3, 0, seats.sharers - 1, name, "sharer");
  const int threads = (int)zl_bounded_argument(L, 5, 1, ZL_MAX_THREADS, name, "threads");
  for (int core = 0; core < cores; core++) CPU_SET(core, &seats.allowed);
  cpu_set_t *homes = lua_newuserdata(L, threads * sizeof *homes);
  zl_thread_homes(root, &seats, threads, homes);
  lua_newtable(L);
  for (int thread = 0; thread < threads; thread++) {
    lua_newtable(L);
    for (int core = 0, count = 0; core < cores; core++) {
      if (!CPU_ISSET(core, &homes[thread])) continue;
      lua_pushinteger(L, core);
      lua_rawseti(L, -2, ++count);
    }
    lua_rawseti(L, -2, thread + 1);
  }
  return 1;
}

// arm_fault(gate, nth) returns how many calls the gate that was armed before has had.
static int arm_fault(lua_State *L) {
  const zl_gate gate = luaL_checkoption(L, 1, "none", zl_gate_names);
  lua_pushnumber(L, (double)zl_fault_arm(gate, luaL_optinteger(L, 2, 0)));
  return 1;
}

// For Lua's own files. Returns the system's words for the failure, if this call must fail.
static int gate_failure(lua_State *L) {
  lua_pushstring(
      L, zl_gate_fails(luaL_checkoption(L, 1, NULL, zl_gate_names)) ? strerror(errno) : NULL);
  return 1;
}

void zl_open_io(lua_State *L) {
  zl_add_type(L, &lock_type, (luaL_Reg[]){{"release", unlock}, {0}});
  zl_add_type(L, &folder_type, (luaL_Reg[]){{0}});
  zl_add_functions(L, (luaL_Reg[]){{"path_kind", path_kind},
                                   {"list_folder", list_folder},
                                   {"path_usage", path_usage},
                                   {"make_folder", make_folder},
                                   {"make_symlink", make_symlink},
                                   {"sync_path", sync_path},
                                   {"rename", rename_path},
                                   {"checksum", checksum},
                                   {"lock_file", lock_file},
                                   {"cgroup_limits", cgroup_limits},
                                   {"thread_homes", thread_homes},
                                   {"arm_fault", arm_fault},
                                   {"gate_failure", gate_failure},
                                   {0}});
}
