// Reads torch's tensors through DLPack. Checked in Python, they would take as long as a small call.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

#include "kernels.h"
#include "native/dlpack.h"

namespace nets {

namespace nb = nanobind;

// Thrown for a tensor that the kernel cannot take. The caller then uses torch's operations.
struct Unsuitable {};

class Reader {
 public:
  // `terms` are the two classes that a tensor may have, and their DLPack capsule.
  explicit Reader(nb::handle terms)
      : classes_{nb::object(terms[0]).ptr(), nb::object(terms[1]).ptr()},
        exchange_(static_cast<const native::dlpack::Exchange*>(
            PyCapsule_GetPointer(nb::object(terms[2]).ptr(), native::dlpack::kCapsuleName))) {
    if (!exchange_) PyErr_Clear();
    require(exchange_ && exchange_->major == native::dlpack::kMajor && exchange_->view);
  }

  static void require(bool holds) {
    if (!holds) throw Unsuitable();
  }

  // Holds an object that no argument holds, and that another thread could drop meanwhile.
  nb::handle keep(nb::object held) { return kept_.emplace_back(std::move(held)); }

  // Of float32 on the CPU.
  native::dlpack::View view(nb::handle tensor) {
    static const nb::handle is_zero = PyUnicode_InternFromString("_is_zerotensor");
    require(tensor.type().is(classes_[0]) || tensor.type().is(classes_[1]));
    native::dlpack::View v;
    if (exchange_->view(tensor.ptr(), &v)) {
      PyErr_Clear();  // it is sparse, say, or has no storage
      throw Unsuitable();
    }
    require(v.device_type == native::dlpack::kCpu && v.type == native::dlpack::kFloat &&
            v.bits == 32 && v.lanes == 1 && v.data);
    v.data += v.byte_offset;
    // Autograd makes zeros without memory, where a view's address is just its offset.
    require(reinterpret_cast<std::uintptr_t>(v.data) > UINT32_MAX ||
            tensor.attr(is_zero)().is(Py_False));
    // A lazily negated tensor is the imaginary part of a conjugate, so no two elements are
    // adjacent.
    static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
    const bool has_run = v.axes > 0 && v.strides[v.axes - 1] == 1 && v.shape[v.axes - 1] > 1;
    require(has_run || tensor.attr(is_neg)().is(Py_False));
    return v;
  }

  // Contiguous. Sets `size` to its number of elements.
  float* floats(nb::handle tensor, Index first_axis, Index& size) {
    const native::dlpack::View v = view(tensor);
    require(v.axes > 0 && v.shape[0] == first_axis);
    size = contiguous_size(v);
    return reinterpret_cast<float*>(v.data);
  }

  float* sized(nb::handle tensor, Index size) {
    const native::dlpack::View v = view(tensor);
    require(contiguous_size(v) == size);
    return reinterpret_cast<float*>(v.data);
  }

  // Contiguous, and [members, *shape].
  float* stacked(nb::handle tensor, Index members, const std::vector<Index>& shape) {
    const native::dlpack::View v = view(tensor);
    require(v.axes == static_cast<int>(shape.size()) + 1 && v.shape[0] == members);
    for (int axis = 1; axis < v.axes; ++axis) require(v.shape[axis] == shape[axis - 1]);
    contiguous_size(v);
    return reinterpret_cast<float*>(v.data);
  }

  // [rows, width] for all members, or [members, rows, width].
  Matrix input(nb::handle tensor, Index members, Index rows, Index width) {
    const native::dlpack::View v = view(tensor);
    const int own = v.axes - 2;
    require((own == 0 || (own == 1 && v.shape[0] == members)) && v.shape[own] == rows &&
            v.shape[own + 1] == width);
    return {reinterpret_cast<float*>(v.data), own ? v.strides[0] : 0, v.strides[own],
            v.strides[own + 1]};
  }

  // [rows, members, width], where a width of 1 need not have an axis.
  Matrix output(nb::handle tensor, Index members, Index rows, Index width) {
    const native::dlpack::View v = view(tensor);
    require((v.axes == 3 ? v.shape[2] == width : v.axes == 2 && width == 1) && v.shape[0] == rows &&
            v.shape[1] == members);
    return {reinterpret_cast<float*>(v.data), v.strides[1], v.strides[0], v.strides[v.axes - 1]};
  }

 private:
  static Index contiguous_size(const native::dlpack::View& v) {
    Index size = 1;
    for (int axis = v.axes; axis-- > 0; size *= v.shape[axis]) {
      require(v.shape[axis] == 1 || v.strides[axis] == size);
    }
    return size;
  }

  const nb::handle classes_[2];
  const native::dlpack::Exchange* const exchange_;
  std::vector<nb::object> kept_;
};

}  // namespace nets
