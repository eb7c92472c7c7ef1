// A copy-on-write view of all files, kept in the folder that this library was loaded from.
//
// `files` there stands for the root. An entry that the program has not changed is a placeholder: a
// symbolic link to the real entry, with a mark in front. Before anything in a folder changes, its
// placeholder becomes a folder of placeholders, so that the kernel lists, renames and removes
// entries by its own rules and no real one is touched. A file is copied when it is first written.
//
// All of this runs between vfork and exec too, so it allocates nothing and calls the kernel itself.
#pragma once

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PLACEHOLDER "/.//./."
#define UNLISTED ".gputwin-unlisted"  // In the copy of a folder that may be entered but not listed.

enum intent {
  READ,
  WRITE,     // The entry's contents, which the user must be allowed to write.
  TRUNCATE,  // The same, and the old contents need not be copied.
  MODIFY,    // Its permissions, times or number of links.
  ENTRY,     // Its name, which is made or removed.
};

struct place {
  char seen[PATH_MAX];    // The path as the program sees it, with no links in it.
  char stored[PATH_MAX];  // Where the entry is.
};

static char library[PATH_MAX], scratch[PATH_MAX], files[PATH_MAX];

static bool join(char* path, const char* first, const char* second, const char* third) {
  if (snprintf(path, PATH_MAX, "%s%s%s", first, second, third) < PATH_MAX) return true;
  errno = ENAMETOOLONG;
  return false;
}

// Other libraries' constructors may open files before this one's has run.
__attribute__((constructor)) static void locate(void) {
  Dl_info info;
  if (files[0] || !dladdr((void*)locate, &info)) return;
  strcpy(library, info.dli_fname);
  *strrchr(strcpy(scratch, library), '/') = 0;
  join(files, scratch, "/files", "");
}

static bool is_within(const char* path, const char* folder) {
  size_t length = strlen(folder);
  return !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
}

static bool is_unguarded(const char* path) {
  return is_within(path, "/proc") || is_within(path, "/sys") ||
         (is_within(path, "/dev") && !is_within(path, "/dev/shm")) ||
         (is_within(path, scratch) && !is_within(path, files));
}

static void strip_files(char* path) {
  size_t length = strlen(files);
  if (is_within(path, files)) memmove(path, path + length, strlen(path + length) + 1);
  if (!path[0]) strcpy(path, "/");
}

static bool read_link(const char* path, char* target) {
  ssize_t length = syscall(SYS_readlinkat, AT_FDCWD, path, target, PATH_MAX - 1);
  if (length >= 0) target[length] = 0;
  return length >= 0;
}

static bool is_placeholder(const char* target) {
  return !strncmp(target, PLACEHOLDER, strlen(PLACEHOLDER));
}

static int status_of(const char* path, struct stat* status) {
  return syscall(SYS_newfstatat, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}

static int open_directly(const char* path, int flags, mode_t mode) {
  return syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, mode);
}

static bool may_write(const char* path) {
  return !syscall(SYS_faccessat, AT_FDCWD, path, W_OK) || (errno != EACCES && errno != EROFS);
}

// The path of a descriptor, or of the working folder.
static bool path_of(int descriptor, char* path) {
  char link[32];
  if (descriptor == AT_FDCWD) return syscall(SYS_getcwd, path, PATH_MAX) > 0;
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  if (read_link(link, path) && path[0] == '/') return true;
  errno = EBADF;
  return false;
}

// Moves `place` from the folder that it names to an entry, past its placeholder. Returns 1 if that
// is a symbolic link to `target`, 0 if it is something else, and -1 if it is not there.
static int descend(struct place* place, const char* name, size_t length, char* target) {
  size_t seen = strlen(place->seen), stored = strlen(place->stored);
  if ((seen > stored ? seen : stored) + length + sizeof UNLISTED + 2 > PATH_MAX)
    return errno = ENAMETOOLONG, -1;
  if (length) {
    sprintf(place->seen + seen, "/%.*s", (int)length, name);
    sprintf(place->stored + stored, "/%.*s", (int)length, name);
  }
  bool is_link = read_link(place->stored, target);
  if (!is_link && errno == ENOENT && is_within(place->stored, files)) {
    struct stat status;
    sprintf(target, "%.*s/%s", (int)stored, place->stored, UNLISTED);
    if (status_of(target, &status) || status_of(place->seen, &status)) return errno = ENOENT, -1;
    is_link = join(target, PLACEHOLDER, place->seen, "");
    syscall(SYS_symlinkat, target, AT_FDCWD, place->stored);
  }
  if (is_link && is_placeholder(target)) {
    strcpy(place->stored, length ? target + strlen(PLACEHOLDER) : "");
    is_link = read_link(length ? place->stored : "/", target);
  }
  return is_link ? 1 : errno == EINVAL ? 0 : -1;
}

// Finds an entry in the view as the kernel would. Only its last part may be missing.
static bool find(int folder, const char* path, bool follow, struct place* place) {
  char whole[PATH_MAX], target[PATH_MAX] = "";
  if (path[0] != '/' && !path_of(folder, target)) return false;
  if (!join(whole, target, path[0] == '/' ? "" : "/", path)) return false;
  for (int links = 0; links <= 40;) {
    strip_files(whole);
    place->seen[0] = 0;
    strcpy(place->stored, files);
    if (descend(place, "", 0, target) < 0)  // This process has outlived the run.
      place->stored[0] = 0;
    for (const char* rest = whole;;) {
      const char* name = rest + strspn(rest, "/");
      size_t length = strcspn(name, "/");
      rest = name + length;
      if (!length) {
        if (!place->seen[0]) strcpy(place->seen, "/");
        if (!place->stored[0]) strcpy(place->stored, "/");
        return true;
      }
      if (length == 1 && name[0] == '.') continue;
      bool last = !rest[strspn(rest, "/")], up = length == 2 && !strncmp(name, "..", 2);
      int found = up ? 1 : descend(place, name, length, target);
      bool passes = !up && is_unguarded(place->seen) && strcmp(place->seen, "/dev");
      if (passes && strncmp(rest, "/files", 6)) {
        join(place->stored, place->seen, rest, "");
        return strcpy(place->seen, place->stored);
      }
      if (found < 0 && !(last && errno == ENOENT)) return false;
      if (found <= 0 || (last && !follow && !up)) continue;
      // Start again, with the link's target or the parent in the place of this part.
      if (up) target[0] = 0;
      links += !up;
      char* slash = strrchr(place->seen, '/');
      if (slash) *(target[0] == '/' ? place->seen : slash) = 0;
      if (!join(place->stored, place->seen, target[0] == '/' ? "" : "/", target)) return false;
      if (!join(target, place->stored, rest, "")) return false;
      strcpy(whole, target);
      break;
    }
  }
  errno = ELOOP;
  return false;
}

static bool fill_folder(const char* copy, const char* real, mode_t mode) {
  if (syscall(SYS_mkdirat, AT_FDCWD, copy, 0700)) return false;
  syscall(SYS_fchmodat, AT_FDCWD, copy, mode | 0700);
  int from = open_directly(real, O_RDONLY | O_DIRECTORY, 0), to = open_directly(copy, O_PATH, 0);
  char entries[4096] __attribute__((aligned(8))), target[PATH_MAX];
  bool done = from >= 0 || (errno == EACCES && !syscall(SYS_symlinkat, "-", to, UNLISTED));
  for (long size; done && from >= 0 && (size = syscall(SYS_getdents64, from, entries, 4096));) {
    done = size > 0;
    for (struct dirent64* entry = (void*)entries; done && (char*)entry < entries + size;
         entry = (void*)((char*)entry + entry->d_reclen)) {
      if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
      done = snprintf(target, PATH_MAX, PLACEHOLDER "%s/%s", real[1] ? real : "", entry->d_name) <
                 PATH_MAX &&
             !syscall(SYS_symlinkat, target, to, entry->d_name);
    }
  }
  if (from >= 0) close(from);
  close(to);
  return done;
}

static bool fill_file(const char* copy, const char* real, mode_t mode, bool with_contents) {
  int to = open_directly(copy, O_WRONLY | O_CREAT | O_EXCL, 0600);
  if (to < 0) return false;
  ssize_t sent = 0;
  if (with_contents) {
    int from = open_directly(real, O_RDONLY, 0);
    while ((sent = from < 0 ? -1 : sendfile(to, from, NULL, 1 << 30)) > 0) continue;
    if (from >= 0) close(from);
  }
  syscall(SYS_fchmod, to, mode);
  close(to);
  return sent == 0;
}

// If `path` is a placeholder, puts a copy of the real entry in its place. The lock must be held.
static bool replace_placeholder(const char* path, bool with_contents) {
  static unsigned drafts;
  char target[PATH_MAX], draft[PATH_MAX], name[48];
  if (!read_link(path, target) || !is_placeholder(target)) return true;
  const char* real = target + strlen(PLACEHOLDER);
  struct stat old;
  snprintf(name, sizeof name, "/draft-%d-%u-%p", getpid(), drafts++, (void*)name);
  if (status_of(real, &old) || !join(draft, scratch, name, "")) return false;
  mode_t mode = old.st_mode & 07777;
  bool made = S_ISDIR(old.st_mode)   ? fill_folder(draft, real, mode)
              : S_ISREG(old.st_mode) ? fill_file(draft, real, mode, with_contents)
              : S_ISLNK(old.st_mode)
                  ? read_link(real, target) && !syscall(SYS_symlinkat, target, AT_FDCWD, draft)
                  : !syscall(SYS_mknodat, AT_FDCWD, draft, old.st_mode, old.st_rdev);
  if (!made) return false;
  struct timespec times[] = {old.st_atim, old.st_mtim};
  if (with_contents) syscall(SYS_utimensat, AT_FDCWD, draft, times, AT_SYMLINK_NOFOLLOW);
  // Readers take no lock, so the entry should never be missing.
  if (!syscall(SYS_renameat2, AT_FDCWD, draft, AT_FDCWD, path, RENAME_EXCHANGE))
    return !syscall(SYS_unlinkat, AT_FDCWD, draft, 0);
  if (S_ISDIR(old.st_mode)) syscall(SYS_unlinkat, AT_FDCWD, path, 0);
  return !syscall(SYS_renameat2, AT_FDCWD, draft, AT_FDCWD, path, 0);
}

// Gives the view its own copy of the folders above an entry, and maybe of the entry.
static bool copy_into_view(struct place* place, bool entry_too, bool with_contents) {
  char path[PATH_MAX];
  int lock = join(path, scratch, "/copying", "") ? open_directly(path, O_RDWR | O_CREAT, 0600) : -1;
  if (lock < 0) return false;
  while (flock(lock, LOCK_EX) && errno == EINTR) continue;
  bool done = join(path, files, place->seen[1] ? place->seen : "", "");
  for (char* slash = path + strlen(files); done && *slash; slash += 1 + strcspn(slash + 1, "/")) {
    *slash = 0;
    done = replace_placeholder(path, true);
    *slash = '/';
    struct place child;  // This makes the placeholder in a folder that could not be listed.
    char target[PATH_MAX];
    sprintf(child.stored, "%.*s", (int)(slash - path), path);
    strcpy(child.seen, child.stored + strlen(files));
    descend(&child, slash + 1, strcspn(slash + 1, "/"), target);
  }
  done = done && (!entry_too || replace_placeholder(path, with_contents));
  int error = errno;
  flock(lock, LOCK_UN);  // A child that another thread has forked shares the descriptor.
  close(lock);
  errno = error;
  strcpy(place->stored, path);
  return done;
}

static bool may_change_parent(const struct place* place) {
  char parent[PATH_MAX];
  strrchr(strcpy(parent, place->seen), '/')[1] = 0;
  return may_write(parent);
}

// Makes sure that what a call is about to change is the view's own.
static bool prepare(struct place* place, enum intent intent) {
  if (intent == READ || is_unguarded(place->seen)) return true;
  struct stat status;
  bool exists = !status_of(place->stored, &status), own = is_within(place->stored, files);
  if (!exists && intent == MODIFY) return false;
  if (!exists || intent == ENTRY) {
    // To the kernel, a placeholder is no folder, so a folder's must go before it is moved.
    return may_change_parent(place) &&
           (own || copy_into_view(place, exists && S_ISDIR(status.st_mode), true));
  }
  bool is_stream = !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode);
  if (own || (intent != MODIFY && is_stream)) return true;
  if (intent != MODIFY && !may_write(place->stored)) return false;
  return copy_into_view(place, true, intent != TRUNCATE);
}

// The path to give the kernel instead, or NULL with errno set.
static const char* redirect(int folder, const char* path, bool follow, enum intent intent,
                            struct place* place) {
  int error = errno;
  locate();
  if (!path[0]) return place->seen[0] = 0, path;
  bool slash = path[strlen(path) - 1] == '/';
  if (!find(folder, path, follow || (slash && intent != ENTRY), place)) return NULL;
  if (!prepare(place, intent)) return NULL;
  if (slash && strlen(place->stored) + 1 < PATH_MAX) strcat(place->stored, "/");
  errno = error;
  return place->stored;
}

// A folder's descriptor must tell its path in the view, also after the folder has been moved.
static const char* redirect_folder(int folder, const char* path, struct place* place) {
  const char* stored = redirect(folder, path, true, READ, place);
  if (stored != place->stored || is_within(stored, files) || is_within(stored, place->seen) ||
      !strcmp(stored, place->seen))
    return stored;
  return copy_into_view(place, true, true) ? place->stored : NULL;
}

// An entry that the view lacks may also have been made by somebody else since, so this is noted.
static int note_removal(int result, const struct place* place) {
  char path[PATH_MAX];
  if (result || !join(path, scratch, "/removed", "")) return result;
  int log = open_directly(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
  if (log >= 0) syscall(SYS_write, log, place->seen, strlen(place->seen) + 1), close(log);
  return result;
}
