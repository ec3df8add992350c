// Sources named *_isa.cpp are compiled once for each instruction set, with SCIFUSE_ISA defined, and
// each instantiates its entry point for that set alone.
#pragma once

#include "scifuse/runtime.h"

#ifdef SCIFUSE_ISA
#include <xsimd/xsimd.hpp>
#endif

namespace scifuse {

#ifdef SCIFUSE_ISA
using CompiledArch = xsimd::best_arch;
#endif

// Calls body.template operator()<isa>().
template <class Body>
void with_isa([[maybe_unused]] Isa isa, Body body) {
#ifdef __x86_64__
  if (isa == Isa::avx512) return body.template operator()<Isa::avx512>();
  if (isa == Isa::avx2) return body.template operator()<Isa::avx2>();
#endif
  body.template operator()<Isa::baseline>();
}

}  // namespace scifuse
