// Deals the projections' cells out to warps. An item's groups of 16 residues are counted along each
// live row, and cut into equal parts, so that a warp reads long runs and can fetch ahead.
#pragma once

#include "opm/problem.h"
#include "scifuse/device.cuh"

namespace scifuse::opm {

// The residues [first, end) of a row.
struct Segment {
  int item, s, first, end;
  int side;   // whose residues they are
  bool both;  // the other side's are the same

  __device__ bool serves(int which) const { return both || which == side; }
};

struct CellTasks {
  int sides;   // 1 if they are the same residues, so that each cell is read once for both
  int groups;  // in a row of the longer side
  int parts;   // of an item's side
  int64_t count;

  CellTasks(const Problem& p, int64_t warps)
      : sides(p.side[0].first == p.side[1].first && p.side[0].count == p.side[1].count ? 1 : 2),
        groups(ceil_div(larger(p.side[0].padded, p.side[1].padded), 16)) {
    const int64_t wholes = int64_t{p.items} * sides, each = int64_t{p.padded_depth} * groups;
    // A few parts each would leave warps idle, so then there are several rounds of them.
    parts = static_cast<int>(
        smaller(each, warps >= 8 * wholes ? warps / wholes : ceil_div(8 * warps, wholes)));
    count = wholes * parts;
  }

  // `Depth` and `Residues` are what the live cells are padded to.
  template <int Depth = 1, int Residues = 16, class Visit>
  __device__ void for_each_segment(const Problem& p, unsigned task, Visit visit) const {
    Digits digits{task};
    const unsigned part = digits.take(parts);
    const int side = sides > 1 ? digits.take(2) : 0, item = static_cast<int>(digits.rest);
    const Live live = p.live_part(item);
    const unsigned rows = p.live ? round_up(live.depth, Depth) : p.padded_depth;
    const unsigned row = p.live ? round_up(live_count(p.side[side], live), Residues) / 16 : groups;
    const unsigned share = rows * row / parts, extra = rows * row - share * parts;
    unsigned left = share + (part < extra ? 1 : 0);
    if (left == 0) return;
    const unsigned first = part * share + smaller(part, extra);
    SCIFUSE_NO_UNROLL
    for (unsigned s = first / row, group = first - s * row; left > 0; ++s, group = 0) {
      const unsigned taken = smaller(left, row - group);
      visit(Segment{item, static_cast<int>(s), static_cast<int>(16 * group),
                    static_cast<int>(16 * (group + taken)), side, sides == 1});
      left -= taken;
    }
  }
};

}  // namespace scifuse::opm
