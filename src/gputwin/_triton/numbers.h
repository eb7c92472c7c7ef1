// Conversions between number formats, and exp, written without branches so that loops vectorise.
#pragma once

#include <math.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

#define BIT_CASTS(name, real, whole)                                                    \
  union name##_parts {                                                                  \
    real value;                                                                         \
    whole bits;                                                                         \
  };                                                                                    \
  INLINE whole name##_to_bits(real x) { return (union name##_parts){.value = x}.bits; } \
  INLINE real name##_from_bits(whole x) { return (union name##_parts){.bits = x}.value; }

BIT_CASTS(f32, float, int32_t)
BIT_CASTS(f64, double, int64_t)

INLINE float power_of_two(int exponent) { return f32_from_bits((127 + exponent) << 23); }

// To a float with so many bits of mantissa and this bias. Beyond `largest` it is `overflow`.
INLINE float narrow(float x, int mantissa, int bias, float largest, float overflow, int truncate) {
  float size = fabsf(x), step = power_of_two(24 - bias - mantissa);
  int32_t bits = f32_to_bits(size), dropped = (1 << (23 - mantissa)) - 1;
  if (!truncate) bits += (dropped >> 1) + (bits >> (23 - mantissa) & 1);
  float subnormal = size + step - step;  // The sum has no bits left for what must go.
  if (truncate) subnormal -= subnormal > size ? power_of_two(1 - bias - mantissa) : 0;
  float result = size < power_of_two(1 - bias) ? subnormal : f32_from_bits(bits & ~dropped);
  return x != x ? x : copysignf(result > largest ? overflow : result, x);
}

INLINE int32_t encode(float x, int width, int mantissa, int bias, int has_infinity) {
  int32_t bits = f32_to_bits(fabsf(x)), all = (1 << (width - 1)) - 1;
  int32_t normal = (bits >> (23 - mantissa)) - ((127 - bias) << mantissa);
  int32_t payload = (bits & 0x7FFFFF) >> (23 - mantissa);
  int32_t special = has_infinity ? (all >> mantissa << mantissa) | payload : all;
  int32_t subnormal = fabsf(x) * power_of_two(bias + mantissa - 1);
  int32_t code = bits >= 0x7F800000 ? special : normal >> mantissa > 0 ? normal : subnormal;
  return code | (f32_to_bits(x) < 0) << (width - 1);
}

INLINE float decode(int32_t bits, int width, int mantissa, int bias, int has_infinity) {
  int32_t all = (1 << (width - 1)) - 1, code = bits & all, shifted = code << (23 - mantissa);
  int special = has_infinity ? code >> mantissa == all >> mantissa : code == all;
  int32_t subnormal = f32_to_bits(code * power_of_two(1 - bias - mantissa));
  int32_t normal = special ? shifted | 0x7F800000 : shifted + ((127 - bias) << 23);
  return f32_from_bits((code >> mantissa ? normal : subnormal) | (bits < 0 ? INT32_MIN : 0));
}

#define NARROW_FLOAT(name, width, mantissa, bias, largest, overflow, has_infinity)               \
  INLINE float round_##name(float x) { return narrow(x, mantissa, bias, largest, overflow, 0); } \
  INLINE float truncate_##name(float x) {                                                        \
    return narrow(x, mantissa, bias, largest, isinf(x) ? overflow : largest, 1);                 \
  }                                                                                              \
  INLINE int##width##_t name##_to_bits(float x) {                                                \
    return encode(x, width, mantissa, bias, has_infinity);                                       \
  }                                                                                              \
  INLINE float name##_from_bits(int##width##_t x) {                                              \
    return decode(x, width, mantissa, bias, has_infinity);                                       \
  }

NARROW_FLOAT(f16, 16, 10, 15, 65504, INFINITY, 1)
// Triton converts to float8 with `cvt.rn.satfinite`, where PyTorch overflows to NaN or infinity.
NARROW_FLOAT(f8E4M3FN, 8, 3, 7, 448, 448, 0)
NARROW_FLOAT(f8E5M2, 8, 2, 15, 57344, 57344, 1)

INLINE int16_t bf16_to_bits(float x) { return f32_to_bits(x) >> 16; }
INLINE float bf16_from_bits(int16_t x) { return f32_from_bits(x * 65536); }
INLINE float truncate_bf16(float x) { return f32_from_bits(f32_to_bits(x) & ~0xFFFF); }
INLINE float round_bf16(float x) {
  int32_t bits = f32_to_bits(x);
  return x != x ? NAN : f32_from_bits((bits + 0x7FFF + (bits >> 16 & 1)) & ~0xFFFF);
}

// Tensor cores ignore the bits that TF32 lacks, and Triton does not round them away first.
INLINE float truncate_tf32(float x) { return f32_from_bits(f32_to_bits(x) & ~0x1FFF); }

INLINE float truncate_f32(double x) { return fabs((float)x) > fabs(x) ? nextafterf(x, 0) : x; }

// The C library's vector forms take a slow path for -inf, which masks and softmax are full of.
// This is exp(r) * 2^n for a whole n and |r| <= ln(2) / 2, to within one unit in the last place.
INLINE float scaled_exp(float r, float n) {
  float sum = 1 / 5040.f;
  sum = ((sum * r + 1 / 720.f) * r + 1 / 120.f) * r + 1 / 24.f;
  sum = ((sum * r + 1 / 6.f) * r + 0.5f) * r * r + r + 1;
  int32_t half = (int32_t)n >> 1;  // 2^n itself may be out of range.
  return sum * power_of_two(half) * power_of_two((int32_t)n - half);
}

INLINE float clamp(float x, float least, float most) {
  x = least > x ? least : x;
  return most < x ? most : x;
}

INLINE float whole(float x) { return x + 0x1.8p23f - 0x1.8p23f; }

INLINE float inline_exp2f(float x) {
  float within = clamp(x, -160, 160), n = whole(within);
  return scaled_exp((within - n) * (float)M_LN2, n);
}

INLINE float inline_expf(float x) {
  float within = clamp(x, -110, 110), n = whole(within * (float)M_LOG2E);
  return scaled_exp(within - n * 0x1.62e4p-1f - n * (float)(M_LN2 - 0x1.62e4p-1), n);
}

#define exp2f inline_exp2f
#define expf inline_expf

// PTX gives 0 for NaN, but the sign bit where the result has 64 bits.
#define SATURATE(name, least, most, for_nan)                                               \
  INLINE name##_t saturate_##name(double x) {                                              \
    return x != x ? for_nan : x <= least ? least : x >= (double)most ? most : (name##_t)x; \
  }

SATURATE(int16, INT16_MIN, INT16_MAX, 0)
SATURATE(int32, INT32_MIN, INT32_MAX, 0)
SATURATE(int64, INT64_MIN, INT64_MAX, INT64_MIN)
SATURATE(uint16, 0, UINT16_MAX, 0)
SATURATE(uint32, 0, UINT32_MAX, 0)
SATURATE(uint64, 0, UINT64_MAX, 1ULL << 63)
