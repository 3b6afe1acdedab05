// The Python module. `_kernel.pyi` describes the arguments.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <functional>
#include <numeric>
#include <unordered_map>

#include "copies.h"
#include "native/isa.h"
#include "native/threads.h"
#include "optimizer.h"
#include "program.h"
#include "tensors.h"

using namespace nets;

namespace {

#ifdef NATIVE_HAS_avx2
const Kernels* const kKernels[] = {&baseline_kernels, &avx2_kernels, &avx512_kernels};
const int kBestIsa = native::best_isa(native::kFma);
#else
const Kernels* const kKernels[] = {&baseline_kernels};
const int kBestIsa = native::kBaseline;
#endif

const Kernels& kernels_of(int isa) {
  if (isa < 0 || isa > kBestIsa) throw std::out_of_range("this CPU has no such instruction set");
  return *kKernels[isa];
}

// False, with nothing written, if `work` meets a tensor that does not suit.
template <class Work>
bool if_suitable(nb::handle terms, Work work) {
  try {
    Reader reader(terms);
    work(reader);
    return true;
  } catch (const Unsuitable&) {
    return false;
  }
}

using OpFields = std::tuple<int, int, int, int, int, int, Index, double, double>;
using Shapes = std::vector<std::vector<Index>>;

class BoundProgram {
 public:
  BoundProgram(const std::vector<OpFields>& ops, std::vector<Index> widths, Shapes shapes)
      : program_(ops_of(ops), std::move(widths), sizes_of(shapes)), shapes_(std::move(shapes)) {}

  Index record_floats(Index members, Index rows) const {
    return program_.record_floats(members, rows);
  }

  bool forward(nb::handle terms, int isa, int threads, Index size, nb::handle members, Index rows,
               nb::handle tensors, nb::handle records, nb::handle inputs,
               nb::handle outputs) const {
    return if_suitable(terms, [&](Reader& reader) {
      const Call call = read_call(reader, isa, threads, size, members, rows, tensors, records);
      const auto from =
          matrices(reader, &Reader::input, call, inputs, program_.input_widths, false);
      const auto to =
          matrices(reader, &Reader::output, call, outputs, program_.output_widths, false);
      const nb::gil_scoped_release unlocked;
      program_.forward(call, from.data(), to.data());
    });
  }

  bool backward(nb::handle terms, int isa, int threads, Index size, Index rows, nb::handle tensors,
                nb::handle records, nb::handle inputs, nb::handle d_outputs, nb::handle d_inputs,
                nb::handle d_tensors) const {
    return if_suitable(terms, [&](Reader& reader) {
      const Call call = read_call(reader, isa, threads, size, nb::none(), rows, tensors, records);
      Reader::require(call.records);
      const auto from =
          matrices(reader, &Reader::input, call, inputs, program_.input_widths, false);
      const Gradients gradients{
          matrices(reader, &Reader::output, call, d_outputs, program_.output_widths, true),
          matrices(reader, &Reader::input, call, d_inputs, program_.input_widths, true),
          stacks(reader, d_tensors, size, true)};
      const nb::gil_scoped_release unlocked;
      program_.backward(call, from.data(), gradients);
    });
  }

 private:
  static std::vector<Op> ops_of(const std::vector<OpFields>& fields) {
    std::vector<Op> ops;
    for (const auto& [kind, out, a, b, weight, bias, place, alpha, beta] : fields) {
      if (kind < 0 || kind >= kKinds) throw std::invalid_argument("there is no such operation");
      ops.push_back({Kind(kind), out, a, b, weight, bias, place, float(alpha), float(beta)});
    }
    return ops;
  }

  static std::vector<Index> sizes_of(const Shapes& shapes) {
    std::vector<Index> sizes;
    for (const std::vector<Index>& shape : shapes) {
      sizes.push_back(std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies()));
    }
    return sizes;
  }

  std::vector<float*> stacks(Reader& reader, nb::handle tensors, Index size, bool optional) const {
    Reader::require(nb::len(tensors) == shapes_.size());
    std::vector<float*> found(shapes_.size());
    for (std::size_t k = 0; k < found.size(); ++k) {
      const nb::object tensor = tensors[k];
      if (!optional || !tensor.is_none()) found[k] = reader.stacked(tensor, size, shapes_[k]);
    }
    return found;
  }

  static std::vector<Matrix> matrices(Reader& reader, decltype(&Reader::input) read,
                                      const Call& call, nb::handle tensors,
                                      const std::vector<Index>& widths, bool optional) {
    Reader::require(nb::len(tensors) == widths.size());
    std::vector<Matrix> found(widths.size());
    for (std::size_t k = 0; k < found.size(); ++k) {
      const nb::object tensor = tensors[k];
      if (optional && tensor.is_none()) continue;
      found[k] = (reader.*read)(tensor, call.members.size(), call.rows, widths[k]);
    }
    return found;
  }

  Call read_call(Reader& reader, int isa, int threads, Index size, nb::handle members, Index rows,
                 nb::handle tensors, nb::handle records) const {
    Reader::require(rows > 0 && size > 0);
    Call call{kernels_of(isa), threads, rows, {}, stacks(reader, tensors, size, false), nullptr};
    if (members.is_none()) {
      call.members.resize(size);
      std::iota(call.members.begin(), call.members.end(), 0);
    } else {
      call.members = nb::cast<std::vector<Index>>(members);
      Reader::require(!call.members.empty());
      for (const Index member : call.members) Reader::require(member >= 0 && member < size);
    }
    if (!records.is_none()) {
      call.records = reader.sized(records, record_floats(call.members.size(), rows));
    }
    return call;
  }

  const Program program_;
  const Shapes shapes_;
};

// A string that is made once.
#define KEY(name)                                                    \
  ([] {                                                              \
    static const nb::handle key = PyUnicode_InternFromString(#name); \
    return key;                                                      \
  }())

double number(const nb::object& value) {
  const double found = PyFloat_AsDouble(value.ptr());
  if (found == -1 && PyErr_Occurred()) throw nb::python_error();
  return found;
}

Settings read_settings(Rule rule, nb::handle group) {
  Settings s{};
  s.lr = number(group[KEY(lr)]), s.weight_decay = number(group[KEY(weight_decay)]);
  const nb::object max_norm = group[KEY(max_grad_norm)];
  s.max_norm = max_norm.is_none() ? INFINITY : number(max_norm);
  if (rule == kSgd) {
    s.momentum = number(group[KEY(momentum)]), s.dampening = number(group[KEY(dampening)]);
    s.nesterov = number(group[KEY(nesterov)]) != 0;
  } else {
    const nb::object betas = group[KEY(betas)];
    s.beta1 = number(betas[0]), s.beta2 = number(betas[1]), s.eps = number(group[KEY(eps)]);
  }
  return s;
}

Stacked read_stacked(Reader& reader, Rule rule, Index members, nb::handle tensor,
                     nb::handle state) {
  Index size;
  Span whole{};
  whole.parameter = reader.floats(tensor, members, size), whole.size = size / members;
  whole.grad = reader.sized(reader.keep(tensor.attr(KEY(grad))), size);
  whole.first_moment =
      reader.sized(reader.keep(state[rule == kSgd ? KEY(momentum_buffer) : KEY(exp_avg)]), size);
  if (rule != kSgd) whole.second_moment = reader.sized(reader.keep(state[KEY(exp_avg_sq)]), size);
  const bool has_marks =
      nb::cast<nb::dict>(tensor.attr(KEY(__dict__))).contains(KEY(_has_member_marks));
  return {whole, reader.sized(reader.keep(state[KEY(step)]), members), has_marks};
}

bool bound_step(nb::handle terms, int isa, int threads, int rule, nb::list groups, nb::list tensors,
                nb::dict states) {
  if (rule < kAdam || rule > kSgd) throw std::out_of_range("there is no such rule");
  return if_suitable(terms, [&](Reader& reader) {
    std::vector<Settings> members;
    members.reserve(groups.size());
    for (nb::handle group : groups) members.push_back(read_settings(Rule(rule), group));
    const Index n = members.size();
    Reader::require(n > 0);
    std::unordered_map<PyObject*, nb::handle> state_of;  // a tensor's own hash is written in Python
    for (const auto [tensor, state] : states) state_of[tensor.ptr()] = state;
    std::vector<Stacked> parameters;
    for (nb::handle tensor : tensors) {
      const nb::handle state = state_of[tensor.ptr()];
      Reader::require(state && nb::len(state));
      parameters.push_back(read_stacked(reader, Rule(rule), n, tensor, state));
    }
    const Kernels& kernels = kernels_of(isa);
    const nb::gil_scoped_release unlocked;
    step(kernels, threads, Rule(rule), members, parameters);
  });
}

bool bound_copy(nb::handle terms, int threads, const std::vector<Index>& places, nb::handle sources,
                nb::handle targets) {
  return if_suitable(terms, [&](Reader& reader) {
    Reader::require(!places.empty() && nb::len(sources) == nb::len(targets));
    const auto [least, most] = std::minmax_element(places.begin(), places.end());
    std::vector<Copy> copies;
    for (std::size_t k = 0; k < nb::len(sources); ++k) {
      const nb::object source = sources[k], target = targets[k];
      const native::dlpack::View v = reader.view(source);
      Reader::require(v.axes > 0 && *least >= -1 && *most < v.shape[0] && v.shape[0] > 0);
      Index size;
      const float* from = reader.floats(source, v.shape[0], size);
      size /= v.shape[0];
      copies.push_back({from, reader.sized(target, size * places.size()), size});
    }
    const nb::gil_scoped_release unlocked;
    copy_members(threads, places, copies);
  });
}

}  // namespace

NB_MODULE(_kernel, m) {
  m.def("instruction_sets", [] {
    nb::list names;
    for (int isa = 0; isa <= kBestIsa; ++isa) names.append(native::kIsaNames[isa]);
    return names;
  });
  m.def("step", &bound_step);
  m.def("copy_members", &bound_copy);
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  nb::class_<BoundProgram>(m, "Program")
      .def(nb::init<const std::vector<OpFields>&, std::vector<Index>, Shapes>())
      .def("record_floats", &BoundProgram::record_floats)
      .def("forward", &BoundProgram::forward, any, any, any, any, optional, any, any, optional, any,
           any)
      .def("backward", &BoundProgram::backward);
  nb::set_leak_warnings(false);  // ensembles may outlive the module when the interpreter exits
}
