#include "smc/cpu/tile_code.h"

#include "runtime/isa.h"
#include "smc/cpu/packed.h"

namespace scifuse::smc::cpu {
namespace {

template <int Width, class Real>
TileCode<Real> beside(const Functions<Real>& model) {
  return {model,
          [](const Rows<Real>& rows, int first, int count, Real* to, int64_t size) {
            rows.template copy<Width>(first, count, to, size);
          },
          sum_moments<CompiledArch, Width, Real>};
}

}  // namespace

template <Isa kIsa, class Real>
TileCode<Real> tile_code(const Job& job, int width) {
  const auto* custom = static_cast<const Functions<Real>*>(
      job.custom ? job.custom->code->on_cpu(kIsa, width) : nullptr);
  if (custom && width == 1) return beside<1>(*custom);
  if (custom && width == 12) return beside<12>(*custom);
  return with_model<Real>(width, [&]<class M>() {
    TileCode<Real> code = beside<M::kWidth>(custom ? *custom : kFunctions<CompiledArch, M>);
    code.takes_normals = !custom;
    if constexpr (M::kWidth > 0 && M::kWidth <= 4) {
      if (!custom) code.advance_few = advance_few<CompiledArch, M>;
    }
    return code;
  });
}

template TileCode<float> tile_code<Isa::SCIFUSE_ISA>(const Job&, int);
template TileCode<double> tile_code<Isa::SCIFUSE_ISA>(const Job&, int);

}  // namespace scifuse::smc::cpu
