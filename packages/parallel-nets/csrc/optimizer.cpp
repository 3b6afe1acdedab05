#include "optimizer.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "native/denormals.h"
#include "native/threads.h"

namespace nets {
namespace {

// Norms are summed by pieces of this size, so they do not depend on who shares the work.
constexpr Index kPieceSize = 2048;
constexpr Index kSizePerThread = 8192;   // elements that repay waking one
constexpr double kLeastEpsilon = 1e-12;  // beside which the root of a denormal is lost in rounding

class Step {
 public:
  Step(const Kernels& kernels, Rule rule, const std::vector<Settings>& members,
       const std::vector<Stacked>& parameters)
      : kernels_(kernels), rule_(rule), members_(members), parameters_(parameters) {
    for (std::size_t k = 0; k < parameters.size(); ++k) {
      const Index size = parameters[k].whole.size;
      for (Index start = 0; start == 0 || start < size; start += kPieceSize) {
        pieces_.push_back({k, start, std::min(kPieceSize, size - start)});
      }
    }
    findings_.resize(members.size() * pieces_.size());
  }

  // Threads take whole members while there are enough to go round, and share each of the rest.
  void run(int thread, int count) {
    // A dead unit's moments decay to denormals and stay there, which makes some CPUs crawl.
    std::optional<native::FlushDenormals> flushing;
    auto has_room = [](const Settings& s) { return s.eps >= kLeastEpsilon; };
    if (rule_ == kSgd || std::all_of(members_.begin(), members_.end(), has_room))
      flushing.emplace();
    const Index n = members_.size(), pieces = pieces_.size(), each = n / count;
    for (Index k = 0, member = thread * each; k < each; ++k, ++member) {
      if (k == 0) measure(member, 0, pieces);
      update(member, 0, pieces, k + 1 < each), count_step(member);
    }
    if (each * count == n) return;
    const Index from = pieces * thread / count, to = pieces * (thread + 1) / count;
    for (Index member = each * count; member < n; ++member) measure(member, from, to);
    barrier_.wait(count);
    for (Index member = each * count; member < n; ++member) update(member, from, to, false);
    barrier_.wait(count);
    for (Index member = each * count; member < n && thread == 0; ++member) count_step(member);
  }

 private:
  struct Part {
    std::size_t parameter;
    Index start, size;
  };
  struct Finding {
    float squares;
    bool is_reached;
  };

  Span span_of(Index member, const Part& piece) const {
    const Span& whole = parameters_[piece.parameter].whole;
    const Index at = member * whole.size + piece.start;
    return {whole.parameter + at,
            whole.first_moment + at,
            whole.second_moment ? whole.second_moment + at : nullptr,
            whole.grad + at,
            piece.size,
            0};
  }

  const Finding* findings_of(Index member) const { return &findings_[member * pieces_.size()]; }

  void measure(Index member, Index from, Index to) {
    for (Index k = from; k < to; ++k) {
      const Span span = span_of(member, pieces_[k]);
      const bool is_reached = !parameters_[pieces_[k].parameter].has_marks || !span.size ||
                              !kernels_.is_all_marks(span.grad, span.size);
      const float squares = is_reached ? kernels_.sum_of_squares(span.grad, span.size) : 0;
      findings_[member * pieces_.size() + k] = {squares, is_reached};
    }
  }

  float norm_of(Index member) const {
    double total = 0;
    for (std::size_t k = 0; k < pieces_.size(); ++k) total += findings_of(member)[k].squares;
    return std::sqrt(static_cast<float>(total));
  }

  // Calls visit(parameter, first piece, end of its pieces) for each that takes the step.
  template <class Visit>
  void each_stepping(Index member, Visit visit) const {
    if (!std::isfinite(norm_of(member))) return;
    const Index pieces = pieces_.size();
    for (Index first = 0, end = 0; first < pieces; first = end) {
      bool is_reached = false;
      for (; end < pieces && pieces_[end].parameter == pieces_[first].parameter; ++end) {
        is_reached |= findings_of(member)[end].is_reached;
      }
      if (is_reached) visit(parameters_[pieces_[first].parameter], first, end);
    }
  }

  // Measuring the next member meanwhile uses the memory while the divider is busy.
  void update(Index member, Index from, Index to, bool measures_next) {
    const Settings& s = members_[member];
    Index measured = measures_next ? from : to;
    const float clip = std::min(1.0, s.max_norm / (norm_of(member) + 1e-6));
    AdamFactors adam{};
    SgdFactors sgd{};
    float known_step = NAN;
    each_stepping(member, [&](const Stacked& parameter, Index first, Index end) {
      const float step = parameter.steps[member] + 1;
      if (step != known_step && rule_ == kSgd) sgd = sgd_factors(s, step, clip);
      if (step != known_step && rule_ != kSgd) adam = adam_factors(s, step, clip);
      known_step = step;
      for (Index k = std::max(first, from); k < std::min(end, to); ++k) {
        Span span = span_of(member, pieces_[k]);
        span.ahead = measures_next ? parameter.whole.size : 0;
        rule_ == kSgd ? kernels_.sgd(span, sgd) : kernels_.adam(span, adam);
        if (measures_next) measure(member + 1, measured, k + 1), measured = k + 1;
      }
    });
    measure(member + 1, measured, to);
  }

  void count_step(Index member) const {
    each_stepping(member,
                  [&](const Stacked& parameter, Index, Index) { ++parameter.steps[member]; });
  }

  AdamFactors adam_factors(const Settings& s, double step, float clip) const {
    const double root = std::sqrt(1 - std::pow(s.beta2, step));
    AdamFactors f;
    f.clip = clip;
    f.decay = rule_ == kAdam ? s.weight_decay : 0;
    f.shrink = rule_ == kAdam ? 1 : 1 - s.lr * s.weight_decay;
    f.rate1 = 1 - s.beta1, f.rate2 = 1 - s.beta2;
    f.eps = s.eps * root;
    f.step_size = s.lr * root / (std::pow(s.beta1, step) - 1);
    return f;
  }

  static SgdFactors sgd_factors(const Settings& s, double step, float clip) {
    SgdFactors f;
    f.clip = clip, f.decay = s.weight_decay, f.momentum = s.momentum;
    f.taken = step > 1 ? 1 - s.dampening : 1;
    f.of_grad = s.nesterov || s.momentum == 0 ? -s.lr : 0;
    f.of_buffer = -s.lr * (s.nesterov ? s.momentum : 1);
    return f;
  }

  const Kernels& kernels_;
  const Rule rule_;
  const std::vector<Settings>& members_;
  const std::vector<Stacked>& parameters_;
  std::vector<Part> pieces_;
  std::vector<Finding> findings_;  // for each member and piece
  native::Barrier barrier_;
};

}  // namespace

void step(const Kernels& kernels, int threads, Rule rule, const std::vector<Settings>& members,
          const std::vector<Stacked>& parameters) {
  Index size = 0;
  for (const Stacked& parameter : parameters) size += parameter.whole.size * members.size();
  Step work(kernels, rule, members, parameters);
  native::run_on_threads(std::min(Index{threads}, size / kSizePerThread),
                         [&](int thread, int count) { work.run(thread, count); });
}

}  // namespace nets
