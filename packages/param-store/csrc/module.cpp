// The Python binding. Python has checked the arguments; the size checks here only keep a bug there
// from corrupting memory.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include "batch.h"
#include "rows.h"

namespace nb = nanobind;
using namespace param_store;

namespace {

template <class... Traits>
using Array = nb::ndarray<Traits..., nb::c_contig, nb::device::cpu>;
using In = Array<nb::ro>;
using Out = Array<>;
using Ids = Array<const int64_t, nb::ndim<1>>;
using OutIds = Array<int64_t, nb::ndim<1>>;

// Binds a method that runs without the GIL.
template <class Class, class Method>
void def(Class& to, const char* name, Method method) {
  to.def(name, method, nb::call_guard<nb::gil_scoped_release>());
}

void require(bool holds) {
  if (!holds) throw std::invalid_argument("param_store._native got arguments of the wrong size");
}

void require_below(const Ids& places, size_t limit) {
  require(std::all_of(places.data(), places.data() + places.size(),
                      [=](int64_t place) { return static_cast<size_t>(place) < limit; }));
}

const char* bytes_of(const In& array) { return static_cast<const char*>(array.data()); }
char* bytes_of(const Out& array) { return static_cast<char*>(array.data()); }

struct Kernels {
  Isa isa;
};

template <class T>
void bind_real(nb::class_<Kernels>& kernels) {
  using Matrix = Array<const T, nb::ndim<2>>;
  using OutMatrix = Array<T, nb::ndim<2>>;
  def(kernels, "sum_rows",
      [](Kernels& self, const Matrix& rows, const Ids& targets, size_t group, const OutMatrix& out,
         size_t threads) {
        require(rows.shape(0) * group == targets.size() && rows.shape(1) == out.shape(1));
        require_below(targets, out.shape(0));
        in_parts(threads, rows.nbytes() * group, [&](Part part) {
          run_on(self.isa, [&] {
            sum_rows(rows.data(), targets.data(), targets.size(), group, out.shape(1), out.data(),
                     out.shape(0), part);
          });
        });
      });
  def(kernels, "gather_rows",
      [](Kernels& self, const Matrix& rows, const Ids& sources, size_t group, const OutMatrix& out,
         size_t threads) {
        require(out.shape(0) * group == sources.size() && rows.shape(1) == out.shape(1));
        require_below(sources, rows.shape(0));
        in_parts(threads, out.nbytes() * group, [&](Part part) {
          const size_t first = part.begin(out.shape(0)), dim = out.shape(1);
          run_on(self.isa, [&] {
            gather_rows(rows.data(), sources.data() + first * group,
                        (part.end(out.shape(0)) - first) * group, group, dim,
                        out.data() + first * dim);
          });
        });
      });
  def(kernels, "all_finite", [](Kernels& self, const Array<const T>& values) {
    bool finite;
    run_on(self.isa, [&] { finite = all_finite(values.data(), values.size()); });
    return finite;
  });
}

void bind_rows(nb::module_& module) {
  nb::class_<Rows> rows(module, "Rows");
  rows.def("__len__", [](Rows& self) { return self.records.size(); });
  def(rows, "reserve", [](Rows& self, size_t extra) { self.records.reserve(extra); });
  def(rows, "read",
      [](Rows& self, const Ids& ids, const Out& out, const Array<bool>& absent, size_t threads) {
        require(out.nbytes() == ids.size() * self.format.value_bytes());
        require(absent.size() == ids.size());
        self.read(ids.data(), ids.size(), bytes_of(out), absent.data(), threads);
      });
  def(rows, "contains", [](Rows& self, const Ids& ids, const Array<bool>& found) {
    require(found.size() == ids.size());
    self.records.for_each(ids.data(), ids.size(), sizeof(Record),
                          [&](size_t i, Record* record) { found.data()[i] = record != nullptr; });
  });
  def(rows, "create", [](Rows& self, const Ids& ids, int64_t step) {
    self.write(ids.data(), ids.size(), nullptr, step);
  });
  def(rows, "assign", [](Rows& self, const Ids& ids, const In& values, int64_t step) {
    require(values.nbytes() == ids.size() * self.format.value_bytes());
    self.write(ids.data(), ids.size(), bytes_of(values), step);
  });
  def(rows, "update",
      [](Rows& self, const Ids& ids, const In& grads, const Coefficients& c, int64_t step,
         size_t threads) {
        require(grads.nbytes() == ids.size() * self.format.dim * self.format.real_size());
        self.update(ids.data(), ids.size(), bytes_of(grads), c, step, threads);
      });
  def(rows, "erase", [](Rows& self, const Ids& ids) {
    for (size_t i = 0; i < ids.size(); ++i) self.records.erase(ids.data()[i]);
  });
  def(rows, "ages", [](Rows& self, const OutIds& ids, const OutIds& touched) {
    require(ids.size() == self.records.size() && touched.size() == ids.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      ids.data()[i] = self.records.at(i)->id;
      touched.data()[i] = self.records.at(i)->touched;
    }
  });
  def(rows, "get", [](Rows& self, size_t start, const Out& out) {
    const size_t stride = self.records.stride(), count = out.nbytes() / stride;
    require(out.nbytes() % stride == 0 && start + count <= self.records.size());
    for (size_t i = 0; i < count; ++i) self.get(start + i, bytes_of(out) + i * stride);
  });
  rows.def_rw("epoch", &Rows::epoch);
  def(rows, "locate", [](Rows& self, const Ids& ids, const OutIds& places) {
    require(places.size() == ids.size());
    self.records.for_each(ids.data(), ids.size(), sizeof(Record), [&](size_t i, Record*) {
      places.data()[i] = self.records.number_of(ids.data()[i]);
    });
  });
  def(rows, "take", [](Rows& self, const Ids& places, const Out& out) {
    const size_t stride = self.records.stride();
    require(out.nbytes() == places.size() * stride);
    require_below(places, self.records.size());
    for (size_t i = 0; i < places.size(); ++i) {
      self.get(places.data()[i], bytes_of(out) + i * stride);
    }
  });
  def(rows, "epochs", [](Rows& self, const Ids& places, const OutIds& out) {
    require(out.size() == places.size());
    require_below(places, self.records.size());
    for (size_t i = 0; i < places.size(); ++i) {
      out.data()[i] = self.records.at(places.data()[i])->epoch;
    }
  });
  def(rows, "put", [](Rows& self, const In& records) {
    require(records.nbytes() % self.records.stride() == 0);
    self.put(bytes_of(records), records.nbytes() / self.records.stride());
  });
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // tables that daemon threads hold at exit are no leak
  module.def("best_isa", [] { return static_cast<int>(best_isa()); });
  bind_rows(module);

  nb::class_<Kernels> kernels(module, "Kernels");
  kernels.def("__init__", [](Kernels* self, int isa) {
    require(isa >= 0 && isa <= static_cast<int>(best_isa()));
    new (self) Kernels{static_cast<Isa>(isa)};
  });
  kernels.def("rows", [](Kernels& self, size_t dim, int dtype, int rule, double first_slot,
                         int initializer, double scale, uint64_t key) {
    require(rule <= static_cast<int>(Rule::kFtrl));  // else an old build would skip every push
    return new Rows({dim, static_cast<Dtype>(dtype), static_cast<Rule>(rule), first_slot,
                     static_cast<Initializer>(initializer), scale, key},
                    self.isa);
  });
  def(kernels, "unique",
      [](Kernels&, const Ids& ids, const OutIds& distinct, const OutIds& inverse) {
        require(distinct.size() == ids.size() && inverse.size() == ids.size());
        require(ids.size() < UINT32_MAX);
        return unique(ids.data(), ids.size(), distinct.data(), inverse.data());
      });
  bind_real<float>(kernels);
  bind_real<double>(kernels);
}
