// The floating-point mode that the CPU code runs in.
#pragma once

#include <cfenv>

namespace scifuse {

// A caller may flush subnormals to zero, as XLA does, and a new thread inherits that. Results would
// then depend on which thread took a task.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    fegetmode(&before_);
    fesetmode(FE_DFL_MODE);
  }
  ~DefaultFloatMode() { fesetmode(&before_); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  femode_t before_{};
};

}  // namespace scifuse
