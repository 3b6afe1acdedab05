// As much of DLPack's C exchange interface as it takes to look at a tensor, without calling Python.
// These layouts are those of its major version 1.
#pragma once

#include <cstdint>

namespace native::dlpack {

constexpr std::uint32_t kMajor = 1;
constexpr std::int32_t kCpu = 1;
constexpr std::uint8_t kInt = 0, kFloat = 2;
constexpr const char* kCapsuleName = "dlpack_exchange_api";

struct View {
  char* data;
  std::int32_t device_type, device, axes;
  std::uint8_t type, bits;
  std::uint16_t lanes;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct Exchange {
  std::uint32_t major, minor;
  void *older, *allocate, *to_managed, *from_managed;
  int (*view)(void* object, View* out);  // optional; nonzero with a Python error set
};

}  // namespace native::dlpack
