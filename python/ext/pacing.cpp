#include "pacing.h"

#include <chrono>

#include "gil.h"
#include "runtime/cuda.h"

namespace scifuse::python {
namespace {

using Clock = std::chrono::steady_clock;

// Longer ranges load and store the particles less often, but answer later.
constexpr double kRangeSeconds = 0.1;
// Reading the clock at every tile would slow the smallest filters.
constexpr int kTilesPerLook = 8;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Even, which spares the GPU's tiled path a copy of the particles.
int64_t range_length(double seconds_per_step) {
  return 2 * static_cast<int64_t>(std::clamp(kRangeSeconds / seconds_per_step / 2, 1.0, 1e9));
}

// One step of a large filter on the CPU can itself take seconds.
class Watch {
 public:
  bool interrupted() {
    if (++tiles_ % kTilesPerLook != 0 || seconds_since(last_) < kRangeSeconds) return false;
    look();
    return error_.has_value();
  }

  void look() {
    const WithGil held;
    if (!error_ && PyErr_CheckSignals() != 0) error_.emplace();
    last_ = Clock::now();
  }

  void raise_if_interrupted() {
    if (error_) throw std::move(*error_);
  }

 private:
  unsigned tiles_ = 0;
  Clock::time_point last_ = Clock::now();
  std::optional<nb::python_error> error_;
};

}  // namespace

void run_in_ranges(Device device, Resources resources, int64_t length, double seconds_per_step,
                   nb::handle progress, const RunRange& run) {
  int64_t steps = range_length(seconds_per_step);
  const bool reports = !progress.is_none();
  if constexpr (kWithCuda) {
    if (device.is_cuda() &&
        ((steps >= length && !reports) || cuda::is_capturing(device, resources.stream)))
      return run(resources, 0, length);
  }
  Watch watch;
  resources.interrupted = [&] { return watch.interrupted(); };
  for (int64_t begin = 0;;) {
    const int64_t end = smaller(begin + steps, length);
    const Clock::time_point start = Clock::now();
    run(resources, begin, end);
    if constexpr (kWithCuda) {
      if (device.is_cuda()) cuda::synchronise(device, resources.stream);
    }
    if (end < length) watch.look();
    watch.raise_if_interrupted();
    if (reports) {
      const WithGil held;
      progress(end - begin);
    }
    if (end == length) return;
    steps = range_length(seconds_since(start) / static_cast<double>(end - begin));
    begin = end;
  }
}

}  // namespace scifuse::python
