// torch's generator for one GPU, in the place of a step's normals.
#pragma once

#include "arrays.h"
#include "torch_draws.h"

namespace scifuse::python {

class TorchStream {
 public:
  // `threads` is how many the device runs at once.
  TorchStream(nb::handle generator, uint32_t threads);

  // Gives the step its draws, moves the generator past them, and returns the array that holds
  // them. It returns nothing for a call whose draws only torch can make.
  nb::object draw(const Host& host, const smc::Plan& plan, smc::StepArgs& args) const;

 private:
  nb::object seed_, offset_, set_offset_;
  uint32_t threads_;
};

void bind_torch_stream(nb::module_& module);

}  // namespace scifuse::python
