// The functions of libdevice that C lacks.
#include "runtime.h"

double sine_of_pi_times(double x) {
  double near = remainder(x, 2);
  return sin(M_PI * (fabs(near) > 0.5 ? copysign(1, near) - near : near));
}

double scaled_erfc(double x) {
  if (x < 100) return expl((long double)x * x) * erfcl(x);
  double step = 1 / (2 * x * x);  // The first terms of the asymptotic series.
  return (1 - step * (1 - 3 * step * (1 - 5 * step))) / x * M_2_SQRTPI / 2;
}

// Newton's method. It is applied to the logarithm, which is nearly a parabola even in the tail.
double inverse_erfc(double x) {
  if (x > 1) return -inverse_erfc(2 - x);
  if (!(x > 0)) return x == 0 ? INFINITY : NAN;
  if (x > 0.5) return inverse_erf(1 - x);
  long double y = sqrt(-log(x));
  for (int n = 0; n < 7; ++n) y += logl(erfcl(y) / x) * scaled_erfc(y) / M_2_SQRTPI;
  return y;
}

double inverse_erf(double x) {
  if (!(fabs(x) < 0.5)) return copysign(inverse_erfc(1 - fabs(x)), x);
  double y = x / M_2_SQRTPI;
  for (int n = 0; n < 5; ++n) y -= (erf(y) - x) * exp(y * y) / M_2_SQRTPI;
  return y;
}

double modified_bessel(int order, double x) {
  if (!(fabs(x) < 1000)) return (order ? x : fabs(x)) * INFINITY;
  long double term = order ? x / 2 : 1, sum = 0;
  for (int n = 1; sum + term != sum; ++n) {
    sum += term;
    term *= (long double)x * x / (4.0 * n * (n + order));
  }
  return sum;
}

uint64_t reverse_bits(uint64_t x) {
  uint64_t reversed = 0;
  for (int n = 0; n < 64; ++n) reversed = reversed << 1 | (x >> n & 1);
  return reversed;
}

uint32_t permute_bytes(uint64_t bytes, uint32_t selectors) {
  uint32_t result = 0;
  for (int n = 0; n < 4; ++n) result |= (bytes >> 8 * (selectors >> 4 * n & 7) & 0xFF) << 8 * n;
  return result;
}

// The variables are volatile so that the arithmetic stays between the changes of mode.
#define IN_TYPE(number, f)                                       \
  ({                                                             \
    volatile long double first = a;                              \
    volatile number x = first, y = b, z = c;                     \
    volatile number exact = operation == 'x'   ? x * y           \
                            : operation == '*' ? fma##f(x, y, z) \
                            : operation == '/' ? x / y           \
                            : operation == 'r' ? sqrt##f(x)      \
                                               : x;              \
    exact;                                                       \
  })

double round_in_mode(int mode, int is_float32, char operation, long double a, double b, double c) {
  int usual = fegetround();
  fesetround(mode);
  volatile double result = is_float32 ? IN_TYPE(float, f) : IN_TYPE(double, );
  fesetround(usual);
  return result;
}
