// Runs a series in ranges, so that Python can answer Ctrl-C and show progress between them.
#pragma once

#include <functional>

#include "arrays.h"

namespace scifuse::python {

using RunRange = std::function<void(const Resources&, int64_t begin, int64_t end)>;

// Call it without the GIL. `progress` is None, or is called with the steps of each range. A short
// series, or one captured in a graph, is a single range, for which nothing waits.
void run_in_ranges(Device device, Resources resources, int64_t length, double seconds_per_step,
                   nb::handle progress, const RunRange& run);

}  // namespace scifuse::python
