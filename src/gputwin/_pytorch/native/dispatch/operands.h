// The operands for which CUDA's arithmetic is not the CPU's. A kernel in Python takes those calls,
// and all others stay fast.
#pragma once

#include <ATen/Dispatch.h>

#include "dispatch/spec.h"
#include "dispatch/widening.h"

namespace gputwin {

// The CPU refuses to divide an integer by 0, and may trap when it divides the least one by -1.
inline bool is_unsafe_division(const at::Tensor& self, const at::Tensor& other) {
  auto is_integer = [](at::ScalarType type) { return type <= at::kLong || type == at::kBool; };
  if (!is_integer(self.scalar_type()) || !is_integer(other.scalar_type())) return false;
  // A divisor with no dimensions is first narrowed to the dividend's type.
  int unused_bits = other.dim() ? 0 : 64 - 8 * self.itemsize();
  at::Tensor divisors =
      (other.is_cuda() ? CpuAliases::alias_for_reading(other) : other).contiguous();
  return AT_DISPATCH_INTEGRAL_TYPES_AND(at::kBool, other.scalar_type(), "divisors", [&] {
    const scalar_t* first = divisors.const_data_ptr<scalar_t>();
    return std::any_of(first, first + divisors.numel(), [&](int64_t divisor) {
      divisor = divisor << unused_bits >> unused_bits;
      return divisor == 0 || divisor == -1;
    });
  });
}

// Whether a half-precision tensor meets a number of another dtype, in a tensor with no dimensions.
inline bool is_half_with_scalar(const at::Tensor& half, const at::Tensor& scalar) {
  return is_half(half.scalar_type()) && !scalar.dim() && scalar.dtype() != half.dtype();
}

inline bool operands_match(When when, const at::Tensor& self, const at::Tensor& other,
                           bool on_device) {
  if (when == When::UnsafeDivision) return is_unsafe_division(self, other);
  return on_device && (is_half_with_scalar(self, other) || is_half_with_scalar(other, self));
}

}  // namespace gputwin
