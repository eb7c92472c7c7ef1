#include "runtime.h"

#include <stdlib.h>

// Running a grid

void stop(struct thread* thread, enum status status, int assertion) {
  struct launch* launch = thread->launch;
  if (!__sync_bool_compare_and_swap(&launch->status, FINISHED, status)) return;
  launch->assertion = assertion;
  for (int axis = 0; axis < 3; ++axis) launch->failed_program[axis] = thread->program[axis];
}

static void note_touched(struct site* site, int64_t start, int64_t end, int64_t bytes) {
  if (!site->bytes || start < site->start) site->start = start;
  if (!site->bytes || end > site->end) site->end = end;
  site->bytes += bytes;
}

static void lock(struct launch* launch) {
  while (__sync_lock_test_and_set(&launch->lock, 1)) continue;
}

static void run_programs(void* given) {
  struct launch* launch = given;
  struct site sites[launch->site_count + 1];
  for (long n = 0; n < launch->site_count; ++n)
    sites[n] = (struct site){.first_range = launch->sites[n].first_range,
                             .ranges = launch->sites[n].ranges};
  struct thread thread = {.launch = launch, .sites = sites};
  char* scratch = aligned_alloc(64, launch->scratch_bytes + 64);
  if (!scratch) return stop(&thread, NO_MEMORY, 0);
  int64_t *grid = launch->grid, count = grid[0] * grid[1] * grid[2], share = count / 64 + 1;
  for (int64_t first; (first = __sync_fetch_and_add(&launch->next_program, share)) < count;) {
    for (int64_t n = first; n < first + share && n < count && !launch->status; ++n) {
      thread.program[0] = n % grid[0];
      thread.program[1] = n / grid[0] % grid[1];
      thread.program[2] = n / grid[0] / grid[1];
      launch->program(&thread, launch->arguments, scratch);
    }
  }
  free(scratch);
  lock(launch);
  for (long n = 0; n < launch->site_count; ++n) {
    struct site *mine = &sites[n], *all = &launch->sites[n];
    if (mine->bytes) note_touched(all, mine->start, mine->end, mine->bytes);
    if (mine->strays && (!all->strays || mine->first_stray < all->first_stray))
      all->first_stray = mine->first_stray;
    all->strays += mine->strays;
  }
  __sync_lock_release(&launch->lock);
}

void run(struct launch* launch) {
  if (launch->parallel) return launch->parallel(run_programs, launch, 0, 0);
  run_programs(launch);
  fflush(stdout);
}

// Loads and stores

static int may_touch(struct thread* thread, const struct site* site, int64_t start, int64_t end) {
  const struct range* ranges = thread->launch->ranges + site->first_range;
  for (long n = 0; n < site->ranges; ++n)
    if (ranges[n].start <= start && start < end && end <= ranges[n].end) return 1;
  return 0;
}

void* locate(struct thread* thread, int number, int64_t address, long bytes) {
  struct site* site = &thread->sites[number];
  if (may_touch(thread, site, address, address + bytes))
    return note_touched(site, address, address + bytes, bytes), (void*)address;
  if (!site->strays++) site->first_stray = address;
  return NULL;
}

INLINE void move(char* memory, char* values, long bytes, int storing) {
  memcpy(storing ? memory : values, storing ? values : memory, bytes);
}

// The usual block lies wholly inside a tensor, and its rows are contiguous.
INLINE void transfer(struct thread* thread, int number, const int64_t* addresses,
                     const int8_t* mask, long count, long row, int width, char* values,
                     int storing) {
  int64_t least = INT64_MAX, most = INT64_MIN, active = mask ? 0 : count;
  for (long n = 0; n < count && !mask; ++n) {
    least = addresses[n] < least ? addresses[n] : least;
    most = addresses[n] > most ? addresses[n] : most;
  }
  for (long n = 0; n < count && mask; ++n) {
    int64_t on = -(int64_t)mask[n], address = addresses[n] & on;
    int64_t low = address | (INT64_MAX & ~on), high = address | (INT64_MIN & ~on);
    least = low < least ? low : least;
    most = high > most ? high : most;
    active -= on;
  }
  struct site* site = &thread->sites[number];
  int inside = may_touch(thread, site, least, most + width);
  if (!storing && (active < count || !inside)) memset(values, 0, count * width);
  if (!active) return;
  if (inside) note_touched(site, least, most + width, active * width);
  for (long start = 0; start < count; start += row) {
    const int64_t* at = addresses + start;
    int64_t scattered = !inside || active < count || at[row - 1] != at[0] + (row - 1) * width;
    if (!scattered)
      for (long n = 0, next = at[0]; n < row; ++n, next += width) scattered |= at[n] ^ next;
    if (!scattered) move((char*)at[0], values + start * width, row * width, storing);
    for (long n = start; scattered && n < start + row; ++n)
      if ((!mask || mask[n]) && (inside || locate(thread, number, addresses[n], width)))
        move((char*)addresses[n], values + n * width, width, storing);
  }
}

#define TRANSFER(width, storing) \
  transfer(thread, site, addresses, mask, count, row, width, (char*)values, storing)
#define BY_WIDTH(storing)             \
  width == 1   ? TRANSFER(1, storing) \
  : width == 2 ? TRANSFER(2, storing) \
  : width == 4 ? TRANSFER(4, storing) \
               : TRANSFER(8, storing)

void load(struct thread* thread, int site, const int64_t* addresses, const int8_t* mask, long count,
          long row, int width, void* values) {
  BY_WIDTH(0);
}

void store(struct thread* thread, int site, const int64_t* addresses, const int8_t* mask,
           long count, long row, int width, const void* values) {
  BY_WIDTH(1);
}

// Matrix products

#ifdef __AVX512F__
#define VECTOR_BYTES 64
#else
#define VECTOR_BYTES 32
#endif

// Tiles of four rows by two vectors stay in registers. Narrower products take the plain loop.
#define DEFINE_DOT(name, number)                                                                \
  DOT(name, number) {                                                                           \
    typedef number vector __attribute__((vector_size(VECTOR_BYTES), aligned(1)));               \
    const long lanes = VECTOR_BYTES / sizeof(number);                                           \
    memcpy(result, c, batch * m * n * sizeof(number));                                          \
    for (; batch--; result += m * n, a += m * k, b += k * n) {                                  \
      int tiled = m % 4 == 0 && n % (2 * lanes) == 0;                                           \
      for (long j = 0; tiled && j < n; j += 2 * lanes)                                          \
        for (long i = 0; i < m; i += 4) {                                                       \
          vector sums[4][2] = {0};                                                              \
          for (long p = 0; p < k; ++p)                                                          \
            for (int r = 0; r < 4; ++r)                                                         \
              for (int v = 0; v < 2; ++v)                                                       \
                sums[r][v] += a[(i + r) * k + p] * ((const vector*)(b + p * n + j))[v];         \
          for (int r = 0; r < 4; ++r)                                                           \
            for (int v = 0; v < 2; ++v) ((vector*)(result + (i + r) * n + j))[v] += sums[r][v]; \
        }                                                                                       \
      for (long i = 0; !tiled && i < m; ++i)                                                    \
        for (long p = 0; p < k; ++p)                                                            \
          INDEPENDENT for (long j = 0; j < n; ++j) result[i * n + j] +=                         \
              a[i * k + p] * b[p * n + j];                                                      \
    }                                                                                           \
  }

DEFINE_DOT(dot_f32, float)
DEFINE_DOT(dot_f64, double)
DEFINE_DOT(dot_i32, int32_t)
