// Max pooling with no branch on the values. PyTorch's kernel for contiguous CPU tensors has one for
// each element, and can take a fifth of a small ResNet's step. The results are the same.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/libgomp.h"

namespace gputwin {

// The window along one dimension.
struct PoolWindow {
  int64_t size, stride, padding, dilation;

  // The first position inside the input, and the end, for one position of the output.
  std::pair<int64_t, int64_t> span(int64_t output, int64_t input_size) const {
    int64_t first = output * stride - padding;
    int64_t end = std::min(first + (size - 1) * dilation + 1, input_size);
    while (first < 0) first += dilation;
    return {first, end};
  }
};

// All three tensors are contiguous, and have the shapes of a valid call.
inline void max_pool2d(const at::Tensor& input, const at::Tensor& output, const at::Tensor& indices,
                       std::array<std::array<int64_t, 4>, 2> windows) {
  using Floats = float __attribute__((vector_size(16)));
  using Integers = int32_t __attribute__((vector_size(16)));
  constexpr int kLanes = 4;  // Each takes a plane of its own.
  const auto down = std::bit_cast<PoolWindow>(windows[0]);
  const auto across = std::bit_cast<PoolWindow>(windows[1]);
  const int64_t height = input.size(-2), width = input.size(-1);
  const int64_t rows = output.size(-2), columns = output.size(-1);
  const int64_t planes = input.numel() / (height * width);
  const float* values = input.const_data_ptr<float>();
  float* maxima = output.mutable_data_ptr<float>();
  int64_t* positions = indices.mutable_data_ptr<int64_t>();
  libgomp::for_each((planes + kLanes - 1) / kLanes, [&](int64_t group) {
    int64_t plane[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      plane[lane] = std::min(group * kLanes + lane, planes - 1);
    auto start = [&](int lane) { return values + plane[lane] * height * width; };
    const float *a = start(0), *b = start(1), *c = start(2), *d = start(3);
    for (int64_t row = 0; row < rows; ++row) {
      auto [top, bottom] = down.span(row, height);
      for (int64_t column = 0; column < columns; ++column) {
        auto [left, right] = across.span(column, width);
        Floats best = Floats{} - INFINITY;
        Integers where = Integers{} + int32_t(top * width + left);
        for (int64_t y = top; y < bottom; y += down.dilation) {
          for (int64_t at = y * width + left; at < y * width + right; at += across.dilation) {
            Floats value{a[at], b[at], c[at], d[at]};
            Integers wins = (value > best) | (value != value);
            best = wins ? value : best;
            where = wins ? Integers{} + int32_t(at) : where;
          }
        }
        for (int lane = 0; lane < kLanes; ++lane) {
          int64_t at = (plane[lane] * rows + row) * columns + column;
          maxima[at] = best[lane], positions[at] = where[lane];
        }
      }
    }
  });
}

}  // namespace gputwin
