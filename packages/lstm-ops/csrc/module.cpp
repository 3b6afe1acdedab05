// The Python binding. Tensors arrive as addresses and strides, already checked by `_native.py`,
// in tuples that follow the structs of lstm.h field by field.
#include <nanobind/nanobind.h>

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "lstm.h"
#include "threads.h"

namespace nb = nanobind;

namespace lstm {
namespace {

// What this CPU can run, best first.
std::vector<std::pair<const char*, const Kernels*>> find_instruction_sets() {
  std::vector<std::pair<const char*, const Kernels*>> sets;
#ifdef LSTM_X86_KERNELS
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.emplace_back("avx512", &avx512_kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.emplace_back("avx2", &avx2_kernels);
  }
#endif
  sets.emplace_back("baseline", &baseline_kernels);
  return sets;
}

const auto instruction_sets = find_instruction_sets();

// Hands out a tuple's items in order, each as the type of the field that it initialises.
class Fields {
 public:
  explicit Fields(nb::handle tuple) : tuple_(nb::cast<nb::tuple>(tuple)) {}

  Index index() { return nb::cast<Index>(next()); }
  bool flag() { return nb::cast<bool>(next()); }
  float number() { return static_cast<float>(nb::cast<double>(next())); }

  template <class T = float>
  T* address() {
    const nb::handle item = next();
    return item.is_none() ? nullptr : reinterpret_cast<T*>(nb::cast<std::uintptr_t>(item));
  }

  Sequence sequence() {
    const nb::handle item = next();
    if (item.is_none()) return {};
    Fields f(item);
    return {f.address(), f.index(), f.index(), f.index()};
  }

  // (address, row stride, column stride), or the address alone of a packed matrix.
  Matrix matrix() {
    const nb::handle item = next();
    if (item.is_none()) return {};
    Fields f(item);
    if (f.tuple_.size() == 1) return {f.address(), 0, 0, true};
    return {f.address(), f.index(), f.index(), false};
  }

 private:
  nb::handle next() {
    if (position_ == tuple_.size()) throw std::length_error("too few fields");
    return tuple_[position_++];
  }

  const nb::tuple tuple_;
  std::size_t position_ = 0;
};

Layer read_layer(nb::handle tuple) {
  Fields f(tuple);
  Layer layer;
  for (Index* size : {&layer.steps, &layer.batch, &layer.inputs, &layer.units, &layer.outputs}) {
    *size = f.index();
  }
  layer.x = f.sequence();
  for (Matrix* w : {&layer.w_ih, &layer.w_hh, &layer.w_hr}) *w = f.matrix();
  for (const float** vector :
       {&layer.b_ih, &layer.b_hh, &layer.peephole, &layer.gate_norm, &layer.cell_norm}) {
    *vector = f.address();
  }
  layer.lengths = f.address<std::int64_t>();
  layer.reset = f.address<bool>();
  layer.dropout = f.address();
  layer.keep_h = f.sequence();
  layer.keep_c = f.sequence();
  layer.reverse = f.flag();
  layer.tf_order = f.flag();
  layer.forget_bias = f.number();
  layer.cell_clip = f.number();
  layer.straight_through = f.flag();
  layer.proj_clip = f.number();
  // Traced programs skip the checks that read values, and a wrong length would leave the arrays.
  for (Index b = 0; layer.lengths && b < layer.batch; ++b) {
    if (layer.lengths[b] < 0 || layer.lengths[b] > layer.steps) {
      throw std::invalid_argument("lengths must be within 0.." + std::to_string(layer.steps) +
                                  ", got " + std::to_string(layer.lengths[b]));
    }
  }
  return layer;
}

void check_record_width(const Layer& layer, Index width) {
  if (width != record_width(layer)) throw std::invalid_argument("records have the wrong width");
}

void run_forward(std::size_t set, int threads, nb::handle fields, nb::handle buffers, Index width) {
  const Layer layer = read_layer(fields);
  Fields f(buffers);
  const ForwardBuffers io{f.address(), f.address(), f.address(), f.address(),
                          f.address(), f.address(), f.address()};
  if (io.records) check_record_width(layer, width);
  const nb::gil_scoped_release unlocked;
  forward(*instruction_sets.at(set).second, threads, layer, io);
}

void run_backward(std::size_t set, int threads, nb::handle fields, nb::handle buffers,
                  Index width) {
  const Layer layer = read_layer(fields);
  Fields f(buffers);
  const BackwardBuffers io{f.address(), f.sequence(), f.sequence(), f.address(), f.address(),
                           f.address(), f.address(),  f.address(),  f.address(), f.address(),
                           f.address(), f.address(),  f.address(),  f.address(), f.address()};
  check_record_width(layer, width);
  const nb::gil_scoped_release unlocked;
  backward(*instruction_sets.at(set).second, threads, layer, io);
}

}  // namespace
}  // namespace lstm

NB_MODULE(_kernel, m) {
  m.def("instruction_sets", [] {
    nb::list names;
    for (const auto& set : lstm::instruction_sets) names.append(set.first);
    return names;
  });
  m.def("forked", &lstm::forked);
  m.def("usable_threads", &lstm::usable_threads);
  m.def("forward", &lstm::run_forward);
  m.def("backward", &lstm::run_backward);
}
