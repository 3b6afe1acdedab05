// The rows of one table on one shard. The twin is PlainRows in reference.py. Not thread-safe.
#pragma once

#include <type_traits>
#include <vector>

#include "loops.h"
#include "records.h"
#include "rules.h"

namespace param_store {

enum class Dtype { kFloat32, kFloat64, kBfloat16 };
enum class Initializer { kConstant, kUniform, kNormal, kTruncatedNormal };

struct RowFormat {
  size_t dim;
  Dtype dtype;
  Rule rule;
  double first_slot;  // what the first slot starts at; the second starts at 0
  Initializer initializer;
  double scale;
  uint64_t key;  // from the seed and the table's name

  size_t value_bytes() const {
    return dim * (dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2);
  }
  size_t real_size() const { return dtype == Dtype::kFloat64 ? 8 : 4; }  // gradients and slots
  size_t slot_offset() const { return (value_bytes() + 3) / 4 * 4; }
  size_t stride() const {
    return (sizeof(Record) + slot_offset() + slot_width(rule, dim) * real_size() + 7) / 8 * 8;
  }
};

class Rows {
 public:
  Rows(const RowFormat& format, Isa isa) : format(format), records(format.stride()), isa_(isa) {}

  // Fills out [count, dim]; an absent id gives its initial value and sets absent [count].
  void read(const int64_t* ids, size_t count, char* out, bool* absent, size_t threads) {
    const size_t bytes = format.value_bytes();
    in_parts(threads, count * (bytes + kMissBytes), [&](Part part) {
      const size_t first = part.begin(count), own = part.end(count) - first;
      typed([&](auto value, auto) {
        records.for_each(ids + first, own, sizeof(Record) + bytes, [&](size_t k, Record* record) {
          const size_t i = first + k;
          absent[i] = !record;
          if (record) {
            std::memcpy(out + i * bytes, record->data(), bytes);
          } else {
            initial_values(ids[i], reinterpret_cast<decltype(value)*>(out + i * bytes));
          }
        });
      });
    });
  }

  // Stores the absent ids. With values [count, dim], overwrites every id's row and keeps its slots.
  void write(const int64_t* ids, size_t count, const char* values, int64_t step) {
    const size_t bytes = format.value_bytes();
    typed([&](auto value, auto real) {
      records.for_each(ids, count, sizeof(Record) + bytes, [&](size_t i, Record* record) {
        if (!record) record = create<decltype(value), decltype(real)>(ids[i], step, !values);
        if (!values) return;
        std::memcpy(record->data(), values + i * bytes, bytes);
        stamp(record, step);
      });
    });
  }

  // One optimizer step with grads [count, dim]. The ids are distinct.
  void update(const int64_t* ids, size_t count, const char* grads, const Coefficients& c,
              int64_t step, size_t threads) {
    const size_t dim = format.dim, wide_floats = format.dtype == Dtype::kBfloat16 ? dim + 16 : 0;
    std::vector<float> wide(threads * wide_floats);
    std::vector<char> absent(count);
    auto update_one = [&](auto value, auto real, size_t i, Record* record, float* wide) {
      using Value = decltype(value);
      using Real = decltype(real);
      stamp(record, step);
      Value* row = reinterpret_cast<Value*>(record->data());
      const Real* grad = reinterpret_cast<const Real*>(grads) + i * dim;
      if constexpr (std::is_same_v<Value, Real>) {
        apply_rule(format.rule, c, dim, row, slots_of<Real>(record), grad);
      } else {
        for (size_t j = 0; j < dim; ++j) wide[j] = widen(row[j]);
        apply_rule(format.rule, c, dim, wide, slots_of<Real>(record), grad);
        const uint64_t noise = draw(~row_key(ids[i]), step);
        for (size_t j = 0; j < dim; ++j) row[j] = round_at_random(wide[j], draw(noise, j));
      }
    };
    in_parts(threads, count * (records.stride() + kMissBytes), [&](Part part) {
      const size_t first = part.begin(count), own = part.end(count) - first;
      float* own_wide = wide.data() + part.number * wide_floats;
      typed([&](auto value, auto real) {
        records.for_each(ids + first, own, records.stride(), [&](size_t k, Record* record) {
          if (record) return update_one(value, real, first + k, record, own_wide);
          absent[first + k] = true;
        });
      });
    });
    typed([&](auto value, auto real) {  // one thread makes the new rows, in order
      for (size_t i = 0; i < count; ++i) {
        if (!absent[i]) continue;
        Record* record = create<decltype(value), decltype(real)>(ids[i], step, true);
        update_one(value, real, i, record, wide.data());
      }
    });
  }

  // Stores whole records [count, stride], replacing any with the same id.
  void put(const char* source, size_t count) {
    for (size_t i = 0; i < count; ++i, source += records.stride()) {
      int64_t head[2];  // the id and the step
      std::memcpy(head, source, sizeof head);
      Record* record = records.find(head[0]);
      if (!record) record = records.append(head[0]);
      std::memcpy(record->data(), source + sizeof head, records.stride() - sizeof head);
      stamp(record, head[1]);
    }
  }

  // Copies a record out as `put` takes it, with all 64 bits for its step.
  void get(size_t number, char* out) const {
    Record* record = records.at(number);
    const int64_t head[2] = {record->id, record->touched};
    std::memcpy(out, head, sizeof head);
    std::memcpy(out + sizeof head, record->data(), records.stride() - sizeof head);
  }

  const RowFormat format;
  Records records;
  uint16_t epoch = 0;  // what each write marks its record with

 private:
  static constexpr size_t kMissBytes = 128;  // finding a row costs as much as moving this

  // Calls body(a stored value, a value of the type to compute in).
  template <class Body>
  void typed(Body body) {
    if (format.dtype == Dtype::kFloat32) return run_on(isa_, [&] { body(float{}, float{}); });
    if (format.dtype == Dtype::kFloat64) return run_on(isa_, [&] { body(double{}, double{}); });
    run_on(isa_, [&] { body(uint16_t{}, float{}); });
  }

  void stamp(Record* record, int64_t step) const {
    record->touched = step;
    record->epoch = epoch;
  }

  uint64_t row_key(int64_t id) const { return mix(format.key ^ draw(id, 2)); }

  template <class Real>
  Real* slots_of(Record* record) const {
    return reinterpret_cast<Real*>(record->data() + format.slot_offset());
  }

  template <class Value>
  void initial_values(int64_t id, Value* row) const {
    const uint64_t key = row_key(id);
    const size_t dim = format.dim;
    const double scale = format.scale;
    const auto fill = [&](auto unit) {
      for (size_t j = 0; j < dim; ++j) {
        if constexpr (std::is_same_v<Value, uint16_t>) {
          row[j] = round_to_nearest(static_cast<float>(scale * unit(j)));
        } else {
          row[j] = static_cast<Value>(scale * unit(j));
        }
      }
    };
    switch (format.initializer) {
      case Initializer::kConstant:
        return fill([](size_t) { return 1.0; });
      case Initializer::kUniform:
        return fill([=](size_t j) { return 2 * fraction(draw(key, j)) - 1; });
      case Initializer::kNormal:
        return fill([=](size_t j) { return normal(draw(key, j), 0); });
      case Initializer::kTruncatedNormal:
        return fill([=](size_t j) { return truncated_normal(draw(key, j)); });
    }
  }

  template <class Value, class Real>
  Record* create(int64_t id, int64_t step, bool with_values) {
    Record* record = records.append(id);
    stamp(record, step);
    std::memset(record->data(), 0, records.stride() - sizeof(Record));
    if (with_values) initial_values(id, reinterpret_cast<Value*>(record->data()));
    const size_t first = std::min(format.dim, slot_width(format.rule, format.dim));
    std::fill_n(slots_of<Real>(record), first, static_cast<Real>(format.first_slot));
    return record;
  }

  Isa isa_;
};

}  // namespace param_store
