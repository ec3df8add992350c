// What a run over a series decides between its steps, and what it records.
#pragma once

#include "scifuse/smc/io.h"

namespace scifuse::smc {

// The steps [first_step, first_step + steps) of a series; `time` is the first one's.
// Functions take a step within that range, where -1 stands for the particles that it starts from.
template <class Real>
struct SeriesIo : Io<Real> {
  int64_t first_step;
  int64_t first_row;  // step 0's among the summaries, which may begin later
  int64_t rows;
  int first_summary;  // the first step that has a row, or `steps`
  int steps;
  uint32_t filters;
  double least_ess;    // a filter resamples below this
  bool adaptive;       // it is neither 0 nor infinite
  bool needs_squares;  // for that choice, or to report the effective sample size

  double* log_total;   // [batch]: of out_log_weights
  int64_t* failed_at;  // [batch]

  // Summaries: all null, or none.
  double* terms;   // [batch, rows]
  Real* ess;       // [batch, rows]
  Real* mean;      // [batch, rows, D]
  Real* variance;  // [batch, rows, D]

  // History, likewise.
  Real* all_particles;     // [batch, rows, P, D]
  Real* all_log_weights;   // [batch, rows, P]
  int32_t* all_ancestors;  // [batch, rows, P]
  double* all_log_totals;  // [batch, rows]

  Strided earlier_log_likelihood;  // null at the start of a series
  Strided earlier_failed_at;

  SCIFUSE_INLINE int64_t row(uint32_t item, int step) const {
    return item * rows + first_row + step;
  }
  SCIFUSE_INLINE bool summarises(int step) const { return step >= first_summary; }

  // Whether the weights before time `next` are resampled. The first particles never are.
  SCIFUSE_INLINE bool resamples(uint32_t next, const WeightSum& sum,
                                const WeightSum& squares) const {
    if (next == 0) return false;
    if (!adaptive) return least_ess > 0;
    return sum.total * sum.total < least_ess * kWeightUnit * squares.total;
  }

  // Weights that are not resampled are lowered by this, so that they stay near zero.
  SCIFUSE_INLINE Real shift(uint32_t next, const WeightSum& sum) const {
    return next == 0 ? 0 : static_cast<Real>(sum.exponent * kLn2);
  }

  SCIFUSE_INLINE void write_moments(uint32_t item, int step, int d, const Moments& moments) const {
    mean[row(item, step) * this->state_size + d] = static_cast<Real>(moments.mean);
    variance[row(item, step) * this->state_size + d] = static_cast<Real>(moments.variance);
  }

  // The particles [begin, end) of a filter whose weights failed at `step`.
  template <class Team>
  SCIFUSE_COLD void write_failure(uint32_t item, int step, int begin, int end) const {
    const int64_t P = this->num_particles, from = row(item, larger(step, first_summary)),
                  to = row(item, steps);
    const int D = this->state_size;
    write_failed_slots<Team>(this->out_particles, this->out_log_weights, nullptr, D, item * P,
                             begin, end);
    for (int64_t at = from; at < to && all_particles; ++at) {
      write_failed_slots<Team>(all_particles, all_log_weights, all_ancestors, D, at * P, begin,
                               end);
    }
    if (begin > 0) return;
    fill_with_nan<Team>(terms, summarises(larger(step, 0)) ? from + 1 : from, to);
    fill_with_nan<Team>(ess, from, to);
    fill_with_nan<Team>(mean, from * D, to * D);
    fill_with_nan<Team>(variance, from * D, to * D);
    fill_with_nan<Team>(all_log_totals, from, to);
  }
};

// What one step found.
struct Weighing {
  WeightSum sum;
  WeightSum squares;
  WeightSum constant;  // the model's
};

// One filter's running log-likelihood. Every member of a team keeps a copy.
template <class Real>
struct Ledger {
  double log_likelihood;
  double log_prior;  // the total weight that the next step begins with
  double log_equal;  // that of weights which were just resampled
  int64_t failed_at;
  uint32_t time;  // of step 0

  SCIFUSE_INLINE void open(const SeriesIo<Real>& io, uint32_t item) {
    const bool continues = io.earlier_log_likelihood.data != nullptr;
    log_likelihood = continues ? *io.earlier_log_likelihood.template at<double>(io.batch, item) : 0;
    failed_at = continues ? *io.earlier_failed_at.template at<int64_t>(io.batch, item) : -1;
    log_equal = ::log(static_cast<double>(io.num_particles)) + io.equal_log_weight;
    log_prior = 0;
    time = io.stream(item).time;
  }

  // Enters `count` steps from `first`, one from each member, so that their logarithms are taken
  // side by side. A filter's entries end with its last step, or with the one at which it fails.
  template <class Team>
  SCIFUSE_INLINE void record(const SeriesIo<Real>& io, uint32_t item, int first, int count,
                             const Weighing& own) {
    const int rank = Team::rank(), step = first + rank;
    const bool failed = !own.sum.usable();
    const double log_total = own.sum.log();
    const uint32_t after = time + step + 1;
    const double next_prior = io.resamples(after, own.sum, own.squares)
                                  ? log_equal
                                  : log_total - io.shift(after, own.sum);
    const double neighbour = Team::from(next_prior, larger(rank - 1, 0));
    double term =
        step < 0 ? 0 : log_total - (rank > 0 ? neighbour : log_prior) + own.constant.log();
    if (failed) term = log_total;
    log_prior = Team::from(next_prior, count - 1);
    SCIFUSE_NO_UNROLL
    for (int member = 0; member < count; ++member) {
      const double next = Team::from(term, member);
      if (failed_at < 0) log_likelihood += next;
    }
    if (rank >= count) return;

    const int at = failed ? larger(step, 0) : step;
    if (io.summarises(at) && at < io.steps) io.terms[io.row(item, at)] = term;
    if (io.summarises(step) && !failed) {
      io.ess[io.row(item, step)] =
          static_cast<Real>(own.sum.total * own.sum.total / (kWeightUnit * own.squares.total));
      if (io.all_log_totals) io.all_log_totals[io.row(item, step)] = log_total;
    }
    if (!failed && step + 1 < io.steps) return;
    io.log_likelihood[item] = log_likelihood;
    io.failed_at[item] = failed && failed_at < 0 ? int64_t{time} + at : failed_at;
    io.log_total[item] = failed ? quiet_nan<double>() : log_total;
  }
};

}  // namespace scifuse::smc
