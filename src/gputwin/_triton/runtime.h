// What a translated kernel calls. `runtime.c` is compiled once, and `kernel.py` fills the structs.
#pragma once

#define _GNU_SOURCE
#include <fenv.h>
#include <stdio.h>
#include <string.h>

#include "numbers.h"

#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

// Programs run in the order of the grid, so one that polls for so long waits for a later one.
#define MOST_POLLS 20000000

enum status { FINISHED, ASSERTION_FAILED, WAITS_FOR_EVER, NO_MEMORY };

struct range {
  int64_t start, end;
};

// One load, store or atomic of the kernel.
struct site {
  int64_t first_range, ranges;  // Of the launch's. It may only touch these.
  int64_t start, end, bytes;    // What it touched.
  int64_t strays, first_stray;  // How many elements lay outside, and where one of them was.
};

struct thread;

struct launch {
  void (*program)(struct thread*, const int64_t* arguments, char* scratch);
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);  // GOMP_parallel, or NULL.
  const int64_t* arguments;
  const struct range* ranges;
  struct site* sites;
  int64_t site_count, scratch_bytes, grid[3];
  int64_t status, assertion, failed_program[3];
  int64_t next_program, lock;
};

struct thread {
  struct launch* launch;
  struct site* sites;
  int32_t program[3];
};

void run(struct launch* launch);
void stop(struct thread* thread, enum status status, int assertion);

// An element that is masked, or lies outside the site's ranges, loads as zero and is not stored.
void load(struct thread*, int site, const int64_t* addresses, const int8_t* mask, long count,
          long row, int width, void* values);
void store(struct thread*, int site, const int64_t* addresses, const int8_t* mask, long count,
           long row, int width, const void* values);
void* locate(struct thread*, int site, int64_t address, long bytes);

#define DOT(name, number)                                                                          \
  void name(number* result, const number* a, const number* b, const number* c, long batch, long m, \
            long n, long k)
DOT(dot_f32, float);
DOT(dot_f64, double);
DOT(dot_i32, int32_t);

double sine_of_pi_times(double x);
double inverse_erf(double x);
double inverse_erfc(double x);
double scaled_erfc(double x);
double modified_bessel(int order, double x);
uint64_t reverse_bits(uint64_t x);
uint32_t permute_bytes(uint64_t bytes, uint32_t selectors);
// `operation` is = for a, x for a * b, * for a * b + c, / for a / b and r for the root of a.
double round_in_mode(int mode, int is_float32, char operation, long double a, double b, double c);
