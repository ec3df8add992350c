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

}  // namespace scifuse
