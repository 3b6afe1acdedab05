#include "direct.h"

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <vector>

#include "arguments.h"
#include "instructions.h"
#include "native/dlpack.h"
#include "rows.h"

namespace lstm {
namespace {

namespace dlpack = native::dlpack;
using Shape = std::initializer_list<Index>;

// Each method gives false or null for what does not suit, and keeps what it has read alive.
class Reader {
 public:
  Reader(const nb::tuple& tensors, bool with_grad)
      : classes_{nb::handle(tensors[0]).ptr(), nb::handle(tensors[1]).ptr()},
        exchange_(static_cast<const dlpack::Exchange*>(
            PyCapsule_GetPointer(nb::handle(tensors[2]).ptr(), dlpack::kCapsuleName))),
        with_grad_(with_grad) {
    if (!exchange_) PyErr_Clear();
    kept_.reserve(16);
  }

  bool usable() const { return exchange_ && exchange_->major == dlpack::kMajor && exchange_->view; }

  bool view(nb::handle tensor, dlpack::View& v) {
    PyObject* type = tensor.type().ptr();
    if (type != classes_[0] && type != classes_[1]) return false;
    if (with_grad_ && tensor.attr(nb::handle(KEY(requires_grad))).is(Py_True)) return false;
    if (tensor.attr(nb::handle(KEY(is_neg)))().is(Py_True)) return false;
    kept_.push_back(nb::borrow(tensor));
    if (!view_fresh(tensor, v)) return false;
    // Autograd makes zeros without memory, where a view's address is just its offset.
    const bool may_be_offset = reinterpret_cast<std::uintptr_t>(v.data) <= UINT32_MAX;
    return !may_be_offset || tensor.attr(nb::handle(KEY(_is_zerotensor)))().is(Py_False);
  }

  bool view_fresh(nb::handle tensor, dlpack::View& v) const {
    if (exchange_->view(tensor.ptr(), &v)) {
      PyErr_Clear();  // it is sparse, say, or has no storage
      return false;
    }
    if (!v.data || v.device_type != dlpack::kCpu || v.lanes != 1) return false;
    v.data += v.byte_offset;
    return true;
  }

  // Of a tensor just viewed, whose `data` another thread may assign while the kernel runs.
  void keep_memory(nb::handle tensor) {
    kept_.push_back(tensor.attr(nb::handle(KEY(untyped_storage)))());
  }

  float* floats(nb::handle tensor, Shape shape) {
    dlpack::View v;
    return view(tensor, v) && is(v, dlpack::kFloat, 32, shape) ? data_of(v) : nullptr;
  }

  // In any form of `_base/packed_weights.py`.
  bool matrix(nb::handle tensor, Index gates, Index rows, Index columns, Matrix& m) {
    dlpack::View v;
    if (!view(tensor, v)) return false;
    const Form form = v.axes < 5 ? kFloat : v.bits == 8 ? kInt8 : kBfloat16;
    const Index n = kPerWord[form], words = (columns + n - 1) / n + kFooterRows[form];
    m = {data_of(v), columns, 1, v.axes != 2, form};
    if (v.axes == 2) return is(v, dlpack::kFloat, 32, {gates * rows, columns});
    if (v.axes == 4) return is(v, dlpack::kFloat, 32, {blocks_of(rows), gates, words, kBlock});
    return is(v, dlpack::kInt, 32 / n, {blocks_of(rows), gates, words, kBlock, n});
  }

  static float* data_of(const dlpack::View& v) { return reinterpret_cast<float*>(v.data); }

  // Of this type and shape, and contiguous.
  static bool is(const dlpack::View& v, int type, int bits, Shape shape) {
    if (v.type != type || v.bits != bits || v.axes != static_cast<int>(shape.size())) return false;
    Index stride = 1;
    for (int axis = v.axes; axis-- > 0; stride *= v.shape[axis]) {
      if (v.shape[axis] != shape.begin()[axis]) return false;
      if (v.shape[axis] != 1 && v.strides[axis] != stride) return false;
    }
    return true;
  }

 private:
  PyObject* const classes_[2];
  const dlpack::Exchange* const exchange_;
  const bool with_grad_;
  std::vector<nb::object> kept_;
};

enum Field { kInputWeight, kRecurrentWeight, kProjection, kInputBias, kRecurrentBias };

bool read_weights(Reader& reader, nb::handle held, nb::handle names, int gates, Layer& layer) {
  Index field = 0;
  for (nb::handle name : nb::cast<nb::list>(names)) {
    const Index k = field++, units = layer.units;
    if (name.is_none()) continue;
    const nb::object value = nb::steal(PyObject_GetItem(held.ptr(), name.ptr()));
    if (!value.is_valid()) return PyErr_Clear(), false;  // a computed weight lies elsewhere
    if (value.is_none()) continue;
    const bool suits =
        k == kInputWeight       ? reader.matrix(value, gates, units, layer.inputs, layer.w_ih)
        : k == kRecurrentWeight ? reader.matrix(value, gates, units, units, layer.w_hh)
        : k == kInputBias
            ? bool(layer.b_ih = reader.floats(value, {gates * units}))
            : k == kRecurrentBias && (layer.b_hh = reader.floats(value, {gates * units}));
    if (!suits) return false;
    reader.keep_memory(value);
  }
  return layer.w_ih.data && layer.w_hh.data;
}

bool read_state(Reader& reader, nb::handle hx, int states, Shape shape, ForwardBuffers& io) {
  if (hx.is_none()) return true;
  if (states == 1) return (io.h0 = reader.floats(hx, shape));
  if (!(PyTuple_Check(hx.ptr()) || PyList_Check(hx.ptr())) || nb::len(hx) != 2) return false;
  return (io.h0 = reader.floats(hx[0], shape)) && (io.c0 = reader.floats(hx[1], shape));
}

// `data` is null if something, such as a mode, has made the result another kind of tensor.
nb::object checked(const Reader& reader, nb::object made, Shape shape, float*& data) {
  dlpack::View v;
  const bool suits = reader.view_fresh(made, v) && Reader::is(v, dlpack::kFloat, 32, shape);
  data = suits ? Reader::data_of(v) : nullptr;
  return made;
}

nb::object new_empty(nb::handle like, Shape shape) {
  const Index* n = shape.begin();
  const auto method = like.attr(nb::handle(KEY(new_empty)));
  return shape.size() == 2 ? method(n[0], n[1]) : method(n[0], n[1], n[2]);
}

}  // namespace

nb::object run_direct(std::size_t set, int threads, nb::tuple tensors, bool with_grad,
                      std::size_t kind, Index inputs, Index units, bool batch_first, bool cell,
                      nb::handle held, nb::list names, nb::handle x, nb::handle hx) {
  const Index count = names.size();
  Reader reader(tensors, with_grad);
  if (!reader.usable() || inputs < 1 || units < 1 || count < 1) return nb::none();
  dlpack::View v;
  if (!reader.view(x, v) || v.type != dlpack::kFloat || v.bits != 32 || v.axes != 3 - cell ||
      v.shape[v.axes - 1] != inputs) {
    return nb::none();
  }
  const int time_axis = batch_first, batch_axis = !cell && !batch_first;
  const Index steps = cell ? 1 : v.shape[time_axis], batch = v.shape[batch_axis];
  Layer plain{};
  plain.steps = steps, plain.batch = batch, plain.inputs = inputs;
  plain.units = plain.outputs = units;
  plain.x = {Reader::data_of(v), v.strides[time_axis], v.strides[batch_axis],
             v.strides[v.axes - 1]};
  plain.cell_clip = plain.proj_clip = std::numeric_limits<float>::infinity();

  std::vector<Call> calls(count, call_of(set, threads, kind, plain));
  const CellKind& cell_kind = calls[0].kind;
  for (Index k = 0; k < count; ++k) {
    if (k) calls[k].layer.inputs = units;
    if (!read_weights(reader, held, names[k], cell_kind.gates, calls[k].layer)) return nb::none();
  }
  const Shape of_cell = {batch, units}, of_stack = {count, batch, units};
  const Shape state_shape = cell ? of_cell : of_stack;
  ForwardBuffers io{};
  if (!read_state(reader, hx, cell_kind.states, state_shape, io)) return nb::none();

  const bool has_c = cell_kind.states == 2;
  const nb::handle empty_like = tensors[3];  // which takes a quarter less time
  nb::object h = hx.is_none() ? new_empty(x, state_shape)
                 : has_c      ? empty_like(hx[0])
                              : empty_like(hx);
  h = checked(reader, h, state_shape, cell ? io.y : io.h);
  const nb::object c = has_c ? checked(reader, empty_like(h), state_shape, io.c) : nb::none();
  if (!(cell ? io.y : io.h) || (has_c && !io.c)) return nb::none();
  nb::object y, below;
  for (Call& call : calls) {
    if (y.is_valid()) below = y, call.layer.x = {io.y, batch * units, units, 1};
    const Shape shape = {steps, batch, units};
    if (!cell)
      y = checked(reader, steps == count ? empty_like(h) : new_empty(x, shape), shape, io.y);
    if (!io.y) return nb::none();
    {
      const nb::gil_scoped_release unlocked;
      forward(call, io);
    }
    for (const float** state : {&io.h0, &io.c0}) *state += *state ? batch * units : 0;
    for (float** state : {&io.h, &io.c}) *state += *state ? batch * units : 0;
  }
  const nb::object state = has_c ? nb::make_tuple(h, c) : h;
  if (cell) return state;
  if (batch_first) y.attr(nb::handle(KEY(transpose_)))(0, 1);  // in place, as torch's GRU does
  return nb::make_tuple(y, state);
}

}  // namespace lstm
