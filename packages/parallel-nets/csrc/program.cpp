#include "program.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "native/scratch.h"
#include "native/threads.h"

namespace nets {
namespace {

constexpr Index kFewRows = 6;  // up to here, dot products beat a block that is mostly padding
// Blocks that go through the whole program together. Backward writes every weight's gradient each
// time, so it takes more.
constexpr Index kForwardBlocks = 4, kBackwardBlocks = 8;
constexpr Index kWideInput = 64;           // narrower ones are cheaper to record than to read again
constexpr Index kWorkPerThread = 1 << 17;  // multiply-adds that repay waking one

Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

}  // namespace

// Each thread takes a run of the members' blocks, the same one in both passes.
class Program::Split {
 public:
  Split(const Program& program, const Call& call)
      : layout(program.layout_for(call.rows)),
        blocks(ceil_div(call.rows, layout.block_rows)),
        program_(program),
        call_(call),
        grain_(layout.block_rows == 1 ? blocks : 1),
        grains_(call.members.size() * blocks / grain_) {
    const Index work = call.members.size() * std::max(call.rows, kFewRows) * program.work_per_row_;
    threads =
        native::usable_threads(std::min({Index{call.threads}, grains_, work / kWorkPerThread}));
  }

  // Among all members' blocks.
  Index start(int thread, int count) const { return grains_ * thread / count * grain_; }

  // Calls visit(piece, whether it is this thread's first of its member). Pieces have at most `most`
  // blocks, and their values lie in the records, or else in `scratch`.
  template <class Visit>
  void each_piece(int thread, int count, Index most, float* const (&scratch)[2],
                  Visit visit) const {
    float* tensors[kMostTensors];
    Piece p{program_.ops_.data(),
            static_cast<int>(program_.ops_.size()),
            program_.widths_.data(),
            program_.sizes_.data(),
            layout,
            -1,
            0,
            0,
            0,
            tensors,
            {scratch[0], scratch[1]}};
    const Index end = start(thread + 1, count);
    for (Index at = start(thread, count); at < end; at += p.blocks) {
      const Index block = at % blocks, left = std::min(blocks - block, end - at);
      const bool first = p.position != at / blocks;
      p.position = at / blocks;
      p.blocks = grain_ > 1 ? left : ceil_div(left, ceil_div(left, most));
      p.first_row = block * layout.block_rows;
      p.rows = std::min(p.blocks * layout.block_rows, call_.rows - p.first_row);
      if (call_.records) p.values[kRecorded] = call_.records + at * layout.block_strides[kRecorded];
      for (std::size_t t = 0; first && t < call_.tensors.size(); ++t) {
        tensors[t] = call_.tensors[t] + call_.members[p.position] * program_.sizes_[t];
      }
      visit(p, first);
    }
  }

  Index most_blocks(Index most) const { return grain_ > 1 ? blocks : std::min(blocks, most); }

  // Room for the values of a piece, apart from the recorded ones if they are `elsewhere`.
  void take(native::Scratch& scratch, Index most, bool elsewhere, float* (&areas)[2]) const {
    areas[kRecorded] =
        scratch.take(elsewhere ? 0 : most_blocks(most) * layout.block_strides[kRecorded]);
    areas[kApart] = scratch.take(most_blocks(most) * layout.block_strides[kApart]);
  }

  const Layout layout;
  const Index blocks;  // of one member
  int threads;

 private:
  const Program& program_;
  const Call& call_;
  const Index grain_, grains_;
};

Program::Program(std::vector<Op> ops, std::vector<Index> widths, std::vector<Index> sizes)
    : ops_(std::move(ops)), widths_(std::move(widths)), sizes_(std::move(sizes)) {
  if (widths_.empty() || widths_.size() > kMostValues || sizes_.size() > kMostTensors) {
    throw std::invalid_argument("the program is empty or too long");
  }
  for (std::size_t value = 0; value < widths_.size(); ++value) {
    const Index width = widths_[value];
    if (width < 1) throw std::invalid_argument("a value has no features");
    const Area area = width >= kWideInput && may_lie_apart(value) ? kApart : kRecorded;
    for (Places* places : {&of_blocks_, &of_rows_}) {
      places->of_values.push_back({area, places->totals[area]});
      places->totals[area] +=
          kBlockRows * (places == &of_rows_ ? ceil_div(width, kBlockRows) : width);
    }
  }
  for (const Op& op : ops_) {
    check(op);
    if (op.kind == kInput) input_widths.push_back(widths_[op.out]);
    if (op.kind == kOutput) output_widths.push_back(widths_[op.a]);
    work_per_row_ += op.kind == kLinear ? sizes_[op.weight] : 4 * widths_[std::max(op.out, op.a)];
  }
}

// Elementwise operations walk all their operands with one stride.
bool Program::may_lie_apart(int value) const {
  return std::all_of(ops_.begin(), ops_.end(), [=](const Op& op) {
    if (op.out == value) return op.kind == kInput;
    return op.kind == kLinear || op.kind == kPlace || op.kind == kSlice ||
           (op.a != value && op.b != value);
  });
}

void Program::check(const Op& op) const {
  auto entry = [](const std::vector<Index>& table, int k) {
    return k < 0 || k >= static_cast<int>(table.size()) ? Index{0} : table[k];
  };
  const Index out = entry(widths_, op.out), a = entry(widths_, op.a), b = entry(widths_, op.b);
  const Index weight = entry(sizes_, op.weight), bias = entry(sizes_, op.bias);
  const bool present = (op.out < 0 || out) && (op.a < 0 || a) && (op.b < 0 || b) &&
                       (op.weight < 0 || weight) && (op.bias < 0 || bias == out) && op.place >= 0;
  auto fits = [&] {
    switch (op.kind) {
      case kInput:
        return out && op.place == static_cast<Index>(input_widths.size());
      case kOutput:
        return a && op.place == static_cast<Index>(output_widths.size());
      case kVector:
        return out && (weight == out || weight == 1);
      case kLinear:
        return weight && weight == out * a && op.out != op.a;
      case kNormalise:
        return out && out == a && b == 1;
      case kAffine:
        return out && out == a && weight == out;
      case kPlace:
        return a && op.place + a <= out;
      case kSlice:
        return out && op.place + out <= a;
      default:
        return out && out == a && op.kind < kKinds && (op.kind >= kRelu || b == out);
    }
  };
  if (!present || !fits()) throw std::invalid_argument("an operation does not fit its operands");
}

Layout Program::layout_for(Index rows) const {
  const Places& places = rows <= kFewRows ? of_rows_ : of_blocks_;
  return {rows <= kFewRows ? 1 : kBlockRows,
          {places.totals[kRecorded], places.totals[kApart]},
          places.of_values.data()};
}

Index Program::record_floats(Index members, Index rows) const {
  const Layout layout = layout_for(rows);
  return members * ceil_div(rows, layout.block_rows) * layout.block_strides[kRecorded];
}

void Program::forward(const Call& call, const Matrix* inputs, const Matrix* outputs) const {
  const Split split(*this, call);
  struct Workspace {
    float* values[2];
  };
  std::vector<Workspace> workspaces(split.threads);
  const native::Scratch scratch([&](native::Scratch& s) {
    for (Workspace& own : workspaces) split.take(s, kForwardBlocks, call.records, own.values);
  });
  native::run_on_threads(split.threads, [&](int thread, int count) {
    split.each_piece(thread, count, kForwardBlocks, workspaces[thread].values,
                     [&](const Piece& p, bool) { call.kernels.forward(p, inputs, outputs); });
  });
}

void Program::backward(const Call& call, const Matrix* inputs, const Gradients& gradients) const {
  const std::size_t tensor_count = sizes_.size();
  bool is_needed[kMostValues] = {};
  for (const Op& op : ops_) {
    auto through = [&](int value) { return value >= 0 && is_needed[value]; };
    auto learns = [&](int tensor) { return tensor >= 0 && gradients.tensors[tensor]; };
    if (op.kind == kOutput) continue;
    is_needed[op.out] |= through(op.a) || through(op.b) || learns(op.weight) || learns(op.bias) ||
                         (op.kind == kInput && gradients.inputs[op.place].data);
  }

  // A thread that starts inside a member sums that member's gradients in a spare place.
  struct Workspace {
    float *values[2], *d_values[2], *transposed, *spare;
  };
  const Split split(*this, call);
  std::vector<Workspace> workspaces(split.threads);
  std::vector<Index> starts(tensor_count + 1);
  std::partial_sum(sizes_.begin(), sizes_.end(), starts.begin() + 1);
  const native::Scratch scratch([&](native::Scratch& s) {
    const Index blocks = split.most_blocks(kBackwardBlocks);
    const Index widest = ceil_div(*std::max_element(widths_.begin(), widths_.end()), kBlockRows);
    for (Workspace& own : workspaces) {
      split.take(s, kBackwardBlocks, true, own.values);
      split.take(s, kBackwardBlocks, false, own.d_values);
      own.transposed = s.take(blocks * kBlockRows * widest * kBlockRows);
      own.spare = s.take(starts.back());
    }
  });

  native::Barrier barrier;
  native::run_on_threads(split.threads, [&](int thread, int count) {
    const Workspace& own = workspaces[thread];
    float* d_tensors[kMostTensors];
    bool is_started[kMostTensors];
    const PieceGradient gradient{inputs,
                                 gradients.outputs.data(),
                                 gradients.inputs.data(),
                                 d_tensors,
                                 is_started,
                                 is_needed,
                                 {own.d_values[0], own.d_values[1]},
                                 own.transposed};
    split.each_piece(thread, count, kBackwardBlocks, own.values, [&](const Piece& p, bool first) {
      for (std::size_t t = 0; first && t < tensor_count; ++t) {
        float* whole = gradients.tensors[t];
        is_started[t] = false;
        d_tensors[t] = !whole        ? nullptr
                       : p.first_row ? own.spare + starts[t]
                                     : whole + call.members[p.position] * sizes_[t];
      }
      call.kernels.backward(p, gradient);
    });

    bool has_waited = false;
    for (int other = 1; other < count; ++other) {
      const Index start = split.start(other, count);
      if (start % split.blocks == 0) continue;
      if (!has_waited) barrier.wait(count), has_waited = true;
      for (std::size_t t = 0; t < tensor_count; ++t) {
        if (!gradients.tensors[t]) continue;
        const Index from = sizes_[t] * thread / count, to = sizes_[t] * (thread + 1) / count;
        float* total = gradients.tensors[t] + call.members[start / split.blocks] * sizes_[t];
        const float* spare = workspaces[other].spare + starts[t];
        for (Index n = from; n < to; ++n) total[n] += spare[n];
      }
    }
  });
}

}  // namespace nets
