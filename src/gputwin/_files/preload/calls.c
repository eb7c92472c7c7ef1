// libc's functions that take a path, each redirected into the view. libc does not call itself
// through these names, so every entry point that programs use needs its own.
#define _GNU_SOURCE
#include "view.h"

#include <spawn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <utime.h>

// The assembler's name keeps the definition clear of the headers' prototypes and macros.
#define DEFINE(result, name, ...)                       \
  result redirected_##name(__VA_ARGS__) __asm__(#name); \
  result redirected_##name(__VA_ARGS__)
#define ALIAS(name, other) __asm__(".globl " #other "\n.set " #other ", " #name)
#define LIBC(name)                                  \
  ({                                                \
    static __typeof__(redirected_##name)* next;     \
    next ? next : (next = dlsym(RTLD_NEXT, #name)); \
  })

// Replaces `path`, or returns `failure`. Some calls take no path and mean the descriptor.
#define REDIRECT(folder, path, follow, intent, failure) \
  struct place path##_place;                            \
  if (path && !(path = redirect(folder, path, follow, intent, &path##_place))) return failure

// A function whose first parameter is a path, or a folder and then a path.
#define BY_PATH(result, name, follow, intent, arguments, ...) \
  DEFINE(result, name, const char* path, ##__VA_ARGS__) {     \
    REDIRECT(AT_FDCWD, path, follow, intent, -1);             \
    return LIBC(name) arguments;                              \
  }
#define BY_FOLDER(result, name, follow, intent, arguments, ...)       \
  DEFINE(result, name, int folder, const char* path, ##__VA_ARGS__) { \
    REDIRECT(folder, path, follow, intent, -1);                       \
    return LIBC(name) arguments;                                      \
  }
#define FOLLOWS(flags) (!((flags) & AT_SYMLINK_NOFOLLOW))

// Opening

static const char* redirect_open(int folder, const char* path, int flags, struct place* place) {
  bool exclusive = (flags & O_CREAT) && (flags & O_EXCL);
  bool follow = !(flags & O_NOFOLLOW) && !exclusive;
  const char* stored = redirect(folder, path, follow, READ, place);
  if (stored != place->stored) return stored;
  struct stat status;
  bool exists = !status_of(stored, &status);
  if (exists && exclusive) return errno = EEXIST, NULL;
  if (!exists && !(flags & O_CREAT)) return NULL;
  if (!exists || (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC))
    return redirect(folder, path, follow, flags & O_TRUNC ? TRUNCATE : WRITE, place);
  // O_CREAT could make a real file if somebody removed this one just now, and no more than that.
  return S_ISDIR(status.st_mode) ? redirect_folder(folder, path, place) : stored;
}

#define MODE_AFTER(flags)               \
  ({                                    \
    va_list rest;                       \
    va_start(rest, flags);              \
    mode_t mode = va_arg(rest, mode_t); \
    va_end(rest);                       \
    mode;                               \
  })

DEFINE(int, openat, int folder, const char* path, int flags, ...) {
  struct place place;
  if (path && !(path = redirect_open(folder, path, flags, &place))) return -1;
  return LIBC(openat)(folder, path, flags, MODE_AFTER(flags));
}
DEFINE(int, open, const char* path, int flags, ...) {
  return redirected_openat(AT_FDCWD, path, flags, MODE_AFTER(flags));
}
DEFINE(int, creat, const char* path, mode_t mode) {
  return redirected_openat(AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC, mode);
}
ALIAS(openat, openat64);
ALIAS(openat, __openat_2);
ALIAS(openat, __openat64_2);
ALIAS(open, open64);
ALIAS(open, __open_2);
ALIAS(open, __open64_2);
ALIAS(creat, creat64);

static int flags_of(const char* mode) {
  int flags = mode[0] == 'r' ? 0 : O_WRONLY | O_CREAT | (mode[0] == 'w' ? O_TRUNC : 0);
  return flags | (strchr(mode, '+') ? O_RDWR : 0) | (strchr(mode, 'x') ? O_EXCL : 0);
}

DEFINE(FILE*, fopen, const char* path, const char* mode) {
  struct place place;
  if (path && !(path = redirect_open(AT_FDCWD, path, flags_of(mode), &place))) return NULL;
  return LIBC(fopen)(path, mode);
}
DEFINE(FILE*, freopen, const char* path, const char* mode, FILE* stream) {
  struct place place;
  if (path && !(path = redirect_open(AT_FDCWD, path, flags_of(mode), &place))) return NULL;
  return LIBC(freopen)(path, mode, stream);
}
ALIAS(fopen, fopen64);
ALIAS(freopen, freopen64);

// Temporary names are made in the view, and then handed back in the caller's template.
static void return_name(char* template, const char* made, int suffix) {
  memcpy(template + strlen(template) - suffix - 6, made + strlen(made) - suffix - 6, 6);
}

DEFINE(int, mkostemps, char* template, int suffix, int flags) {
  const char* path = template;
  REDIRECT(AT_FDCWD, path, false, ENTRY, -1);
  int descriptor = LIBC(mkostemps)((char*)path, suffix, flags);
  if (descriptor >= 0) return_name(template, path, suffix);
  return descriptor;
}
DEFINE(int, mkstemps, char* name, int suffix) { return redirected_mkostemps(name, suffix, 0); }
DEFINE(int, mkostemp, char* name, int flags) { return redirected_mkostemps(name, 0, flags); }
DEFINE(int, mkstemp, char* name) { return redirected_mkostemps(name, 0, 0); }
ALIAS(mkostemps, mkostemps64);
ALIAS(mkstemps, mkstemps64);
ALIAS(mkostemp, mkostemp64);
ALIAS(mkstemp, mkstemp64);

DEFINE(char*, mkdtemp, char* template) {
  const char* path = template;
  REDIRECT(AT_FDCWD, path, false, ENTRY, NULL);
  if (!LIBC(mkdtemp)((char*)path)) return NULL;
  return_name(template, path, 0);
  return template;
}

DEFINE(FILE*, tmpfile, void) {
  char name[] = P_tmpdir "/tmpfXXXXXX";
  int descriptor = redirected_mkstemp(name);
  if (descriptor < 0) return NULL;
  unlink(name);
  return fdopen(descriptor, "w+b");
}
ALIAS(tmpfile, tmpfile64);

// Looking

// A moved folder is copied when it is opened, and programs check that it is the one that they saw.
static const char* redirect_status(int folder, const char* path, int flags, struct place* place) {
  struct stat status;
  const char* stored = redirect(folder, path, FOLLOWS(flags), READ, place);
  bool is_moved =
      stored == place->stored && !is_within(stored, files) && !is_within(stored, place->seen);
  if (!is_moved || status_of(stored, &status) || !S_ISDIR(status.st_mode)) return stored;
  return redirect_folder(folder, path, place);
}

DEFINE(int, statx, int folder, const char* path, int flags, unsigned mask, void* status) {
  struct place place;
  if (path && !(path = redirect_status(folder, path, flags, &place))) return -1;
  return LIBC(statx)(folder, path, flags, mask, status);
}
DEFINE(int, fstatat, int folder, const char* path, struct stat* status, int flags) {
  struct place place;
  if (path && !(path = redirect_status(folder, path, flags, &place))) return -1;
  return syscall(SYS_newfstatat, folder, path, status, flags);
}
DEFINE(int, stat, const char* path, struct stat* status) {
  return redirected_fstatat(AT_FDCWD, path, status, 0);
}
DEFINE(int, lstat, const char* path, struct stat* status) {
  return redirected_fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
// What was built against glibc 2.32 or older, as wheels are, calls these with a version in front.
#define VERSION __attribute__((unused)) int version
DEFINE(int, __fxstatat, VERSION, int folder, const char* path, struct stat* status, int flags) {
  return redirected_fstatat(folder, path, status, flags);
}
DEFINE(int, __xstat, VERSION, const char* path, struct stat* s) { return redirected_stat(path, s); }
DEFINE(int, __lxstat, VERSION, const char* p, struct stat* s) { return redirected_lstat(p, s); }
ALIAS(fstatat, fstatat64);
ALIAS(stat, stat64);
ALIAS(lstat, lstat64);
ALIAS(__fxstatat, __fxstatat64);
ALIAS(__xstat, __xstat64);
ALIAS(__lxstat, __lxstat64);

BY_FOLDER(int, faccessat, FOLLOWS(flags), READ, (folder, path, mode, flags), int mode, int flags)
BY_FOLDER(ssize_t, readlinkat, false, READ, (folder, path, text, size), char* text, size_t size)
BY_PATH(ssize_t, readlink, false, READ, (path, text, size), char* text, size_t size)
BY_PATH(int, access, true, READ, (path, mode), int mode)
BY_PATH(int, euidaccess, true, READ, (path, mode), int mode)
BY_PATH(int, statfs, true, READ, (path, status), void* status)
BY_PATH(int, statvfs, true, READ, (path, status), void* status)
BY_PATH(long, pathconf, true, READ, (path, name), int name)
BY_PATH(ssize_t, listxattr, true, READ, (path, list, size), char* list, size_t size)
BY_PATH(ssize_t, llistxattr, false, READ, (path, list, size), char* list, size_t size)
BY_PATH(ssize_t, getxattr, true, READ, (path, key, to, size), char* key, void* to, size_t size)
BY_PATH(ssize_t, lgetxattr, false, READ, (path, key, to, size), char* key, void* to, size_t size)
BY_PATH(int, scandir, true, READ, (path, list, keep, order), void* list, void* keep, void* order)
ALIAS(euidaccess, eaccess);
ALIAS(statfs, statfs64);
ALIAS(statvfs, statvfs64);
ALIAS(scandir, scandir64);

DEFINE(char*, realpath, const char* path, char* result) {
  struct stat status;
  if (!path) return errno = EINVAL, NULL;
  REDIRECT(AT_FDCWD, path, true, READ, NULL);
  if (is_unguarded(path_place.seen)) {
    char* whole = LIBC(realpath)(path, path_place.seen);
    if (!whole) return NULL;
    strip_files(whole);
  } else if (status_of(path, &status)) {
    return NULL;
  }
  return result ? strcpy(result, path_place.seen) : strdup(path_place.seen);
}
DEFINE(char*, canonicalize_file_name, const char* path) { return redirected_realpath(path, NULL); }
ALIAS(realpath, __realpath_chk);

// Folders

DEFINE(DIR*, opendir, const char* path) {
  struct place place;
  return (path = redirect_folder(AT_FDCWD, path, &place)) ? LIBC(opendir)(path) : NULL;
}

// A link may be a placeholder. Callers ask lstat about an entry of unknown type.
DEFINE(struct dirent*, readdir, DIR* folder) {
  struct dirent* entry = LIBC(readdir)(folder);
  if (entry && entry->d_type == DT_LNK) entry->d_type = DT_UNKNOWN;
  return entry;
}
ALIAS(readdir, readdir64);

DEFINE(int, chdir, const char* path) {
  struct place place;
  return (path = redirect_folder(AT_FDCWD, path, &place)) ? LIBC(chdir)(path) : -1;
}

DEFINE(char*, getcwd, char* result, size_t size) {
  char path[PATH_MAX];
  locate();
  if (!path_of(AT_FDCWD, path)) return NULL;
  strip_files(path);
  if ((result || size) && strlen(path) >= size) return errno = ERANGE, NULL;
  if (!result && !(result = malloc(size ? size : strlen(path) + 1))) return NULL;
  return strcpy(result, path);
}
ALIAS(getcwd, __getcwd_chk);

// Making, moving and removing entries

static const char* redirect_new(int folder, const char* path, struct place* place) {
  struct stat status;
  if (!redirected_fstatat(folder, path, &status, AT_SYMLINK_NOFOLLOW)) return errno = EEXIST, NULL;
  return redirect(folder, path, false, ENTRY, place);
}

#define REDIRECT_NEW(folder, path) \
  struct place path##_place;       \
  if (!(path = redirect_new(folder, path, &path##_place))) return -1

DEFINE(int, mkdirat, int folder, const char* path, mode_t mode) {
  REDIRECT_NEW(folder, path);
  return LIBC(mkdirat)(folder, path, mode);
}
DEFINE(int, mknodat, int folder, const char* path, mode_t mode, dev_t device) {
  REDIRECT_NEW(folder, path);
  return syscall(SYS_mknodat, folder, path, mode, device);
}
DEFINE(int, symlinkat, const char* target, int folder, const char* path) {
  REDIRECT_NEW(folder, path);
  return LIBC(symlinkat)(target, folder, path);
}
DEFINE(int, linkat, int from, const char* old, int to, const char* new, int flags) {
  REDIRECT_NEW(to, new);
  REDIRECT(from, old, flags & AT_SYMLINK_FOLLOW, MODIFY, -1);
  return LIBC(linkat)(from, old, to, new, flags);
}
DEFINE(int, unlinkat, int folder, const char* path, int flags) {
  struct stat status;
  if (redirected_fstatat(folder, path, &status, AT_SYMLINK_NOFOLLOW)) return -1;
  REDIRECT(folder, path, false, ENTRY, -1);
  return note_removal(LIBC(unlinkat)(folder, path, flags), &path_place);
}
DEFINE(int, renameat2, int from, const char* old, int to, const char* new, unsigned flags) {
  REDIRECT(from, old, false, ENTRY, -1);
  REDIRECT(to, new, false, ENTRY, -1);
  return note_removal(syscall(SYS_renameat2, from, old, to, new, flags), &old_place);
}

DEFINE(int, mkdir, const char* path, mode_t mode) { return mkdirat(AT_FDCWD, path, mode); }
DEFINE(int, mknod, const char* p, mode_t mode, dev_t d) { return mknodat(AT_FDCWD, p, mode, d); }
DEFINE(int, mkfifoat, int at, const char* p, mode_t m) { return mknodat(at, p, m | S_IFIFO, 0); }
DEFINE(int, mkfifo, const char* path, mode_t mode) { return mkfifoat(AT_FDCWD, path, mode); }
DEFINE(int, symlink, const char* to, const char* path) { return symlinkat(to, AT_FDCWD, path); }
DEFINE(int, link, const char* a, const char* b) { return linkat(AT_FDCWD, a, AT_FDCWD, b, 0); }
DEFINE(int, unlink, const char* path) { return unlinkat(AT_FDCWD, path, 0); }
DEFINE(int, rmdir, const char* path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
DEFINE(int, remove, const char* path) {
  return !unlink(path) ? 0 : errno == EISDIR ? rmdir(path) : -1;
}
DEFINE(int, renameat, int from, const char* old, int to, const char* new) {
  return redirected_renameat2(from, old, to, new, 0);
}
DEFINE(int, rename, const char* a, const char* b) { return renameat(AT_FDCWD, a, AT_FDCWD, b); }

// Sizes, permissions, owners, times and attributes

BY_PATH(int, truncate, true, WRITE, (path, size), off_t size)
BY_PATH(int, chmod, true, MODIFY, (path, mode), mode_t mode)
BY_PATH(int, lchmod, false, MODIFY, (path, mode), mode_t mode)
BY_PATH(int, chown, true, MODIFY, (path, user, group), uid_t user, gid_t group)
BY_PATH(int, lchown, false, MODIFY, (path, user, group), uid_t user, gid_t group)
BY_PATH(int, utime, true, MODIFY, (path, times), const void* times)
BY_PATH(int, utimes, true, MODIFY, (path, times), const void* times)
BY_PATH(int, lutimes, false, MODIFY, (path, times), const void* times)
BY_PATH(int, removexattr, true, MODIFY, (path, key), const char* key)
BY_PATH(int, lremovexattr, false, MODIFY, (path, key), const char* key)
BY_PATH(int, setxattr, true, MODIFY, (path, key, value, size, flags), const char* key,
        const void* value, size_t size, int flags)
BY_PATH(int, lsetxattr, false, MODIFY, (path, key, value, size, flags), const char* key,
        const void* value, size_t size, int flags)
BY_FOLDER(int, fchmodat, FOLLOWS(flags), MODIFY, (folder, path, mode, flags), mode_t mode,
          int flags)
BY_FOLDER(int, fchownat, FOLLOWS(flags), MODIFY, (folder, path, user, group, flags), uid_t user,
          gid_t group, int flags)
BY_FOLDER(int, utimensat, FOLLOWS(flags), MODIFY, (folder, path, times, flags), const void* times,
          int flags)
BY_FOLDER(int, futimesat, true, MODIFY, (folder, path, times), const void* times)
ALIAS(truncate, truncate64);

// A descriptor that was opened for reading may be of a real file.
static bool is_real_file(int descriptor, char* path) {
  struct stat status;
  locate();
  return path_of(descriptor, path) && !is_within(path, files) && !is_unguarded(path) &&
         !status_of(path, &status);
}

#define BY_DESCRIPTOR(name, by_path, arguments, ...)    \
  DEFINE(int, name, int descriptor, __VA_ARGS__) {      \
    char path[PATH_MAX];                                \
    if (is_real_file(descriptor, path)) return by_path; \
    return LIBC(name) arguments;                        \
  }

BY_DESCRIPTOR(fchmod, redirected_chmod(path, mode), (descriptor, mode), mode_t mode)
BY_DESCRIPTOR(fchown, redirected_chown(path, user, group), (descriptor, user, group), uid_t user,
              gid_t group)
BY_DESCRIPTOR(futimens, redirected_utimensat(AT_FDCWD, path, times, 0), (descriptor, times),
              const void* times)
BY_DESCRIPTOR(futimes, redirected_utimes(path, times), (descriptor, times), const void* times)
BY_DESCRIPTOR(fremovexattr, redirected_removexattr(path, key), (descriptor, key), const char* key)
BY_DESCRIPTOR(fsetxattr, redirected_setxattr(path, key, value, size, flags),
              (descriptor, key, value, size, flags), const char* key, const void* value,
              size_t size, int flags)

// Unix sockets

typedef int socket_call(int, const void*, socklen_t);

static int call_socket(socket_call* call, int socket, const struct sockaddr_un* given,
                       socklen_t size, bool binds) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  char name[sizeof address + 1] = "";
  if (size <= sizeof address.sun_family || size > sizeof address || given->sun_family != AF_UNIX ||
      !given->sun_path[0])
    return call(socket, given, size);
  const char* path = memcpy(name, given->sun_path, size - sizeof address.sun_family);
  REDIRECT(AT_FDCWD, path, !binds, binds ? ENTRY : READ, -1);
  int folder = -1;
  if (strlen(path) < sizeof address.sun_path) {
    strcpy(address.sun_path, path);
  } else {  // A bound socket tells this name to others, so its folder stays open.
    char* slash = strrchr(path_place.stored, '/');
    *slash = 0;
    folder = open_directly(path, O_PATH, 0);
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/%d/fd/%d/%s", getpid(), folder,
             slash + 1);
  }
  int result = call(socket, &address, sizeof address);
  if (folder >= 0 && (result || !binds)) close(folder);
  return result;
}

DEFINE(int, bind, int socket, const void* address, socklen_t size) {
  return call_socket(LIBC(bind), socket, address, size, true);
}
DEFINE(int, connect, int socket, const void* address, socklen_t size) {
  return call_socket(LIBC(connect), socket, address, size, false);
}

// Programs and libraries

// A script and a virtual environment depend on the name that they were started by, so that stays
// wherever the kernel finds the same file under it.
static const char* redirect_program(const char* path, struct place* place) {
  struct stat real, own;
  const char* stored = redirect(AT_FDCWD, path, true, READ, place);
  bool same = stored && !syscall(SYS_newfstatat, AT_FDCWD, path, &real, 0) &&
              !status_of(stored, &own) && real.st_dev == own.st_dev && real.st_ino == own.st_ino;
  return same ? path : stored;
}

static const char* redirect_command(const char* name, struct place* place) {
  return name && strchr(name, '/') ? redirect_program(name, place) : name;
}

static size_t count(char* const* list) {
  size_t length = 0;
  while (list && list[length]) ++length;
  return length;
}

// A child stays in the view even if its parent gives it another LD_PRELOAD, or none.
static char** with_preload(char* const* given, char** variables, char setting[PATH_MAX]) {
  const char* others = "";
  size_t length = 0;
  for (; given && *given; ++given) {
    if (strncmp(*given, "LD_PRELOAD=", 11)) {
      variables[length++] = *given;
    } else {
      others = *given + 11;
    }
  }
  locate();
  if (strstr(others, library) || !join(setting, "LD_PRELOAD=", library, *others ? " " : ""))
    strcpy(setting, "LD_PRELOAD=");
  strncat(setting, others, PATH_MAX - strlen(setting) - 1);
  variables[length++] = setting;
  variables[length] = NULL;
  return variables;
}

#define PREPARE_PROGRAM(find_program, failure)                \
  struct place place;                                         \
  char *variables[count(environment) + 2], setting[PATH_MAX]; \
  if (!(path = find_program(path, &place))) return failure;   \
  environment = with_preload(environment, variables, setting)

DEFINE(int, execve, const char* path, char* const* words, char* const* environment) {
  PREPARE_PROGRAM(redirect_program, -1);
  return syscall(SYS_execve, path, words, environment);
}
DEFINE(int, execvpe, const char* path, char* const* words, char* const* environment) {
  PREPARE_PROGRAM(redirect_command, -1);
  return LIBC(execvpe)(path, words, environment);
}
DEFINE(int, execv, const char* path, char* const* words) { return execve(path, words, environ); }
DEFINE(int, execvp, const char* path, char* const* words) { return execvpe(path, words, environ); }
DEFINE(int, posix_spawn, pid_t* child, const char* path, const void* actions, const void* settings,
       char* const* words, char* const* environment) {
  PREPARE_PROGRAM(redirect_program, errno);
  return LIBC(posix_spawn)(child, path, actions, settings, words, environment);
}
DEFINE(int, posix_spawnp, pid_t* child, const char* path, const void* actions, const void* settings,
       char* const* words, char* const* environment) {
  PREPARE_PROGRAM(redirect_command, errno);
  return LIBC(posix_spawnp)(child, path, actions, settings, words, environment);
}
DEFINE(int, posix_spawn_file_actions_addopen, void* actions, int descriptor, const char* path,
       int flags, mode_t mode) {
  struct place place;
  if (!(path = redirect_open(AT_FDCWD, path, flags, &place))) return errno;
  return LIBC(posix_spawn_file_actions_addopen)(actions, descriptor, path, flags, mode);
}

// dlopen searches the run path of its caller, so it must be reached by a tail call.
DEFINE(void*, dlopen, const char* path, int flags) {
  static __thread struct place place;
  const char* stored = redirect_command(path, &place);
  return LIBC(dlopen)(stored ? stored : path, flags);
}
