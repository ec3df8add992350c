// One of CUDA's libraries, loaded on first use, so that importing ours needs none of them.
#pragma once

#include <dlfcn.h>

#include "runtime/checks.h"

namespace scifuse::cuda {

class Library {
 public:
  // `user` says what needs it.
  Library(const char* name, int version, const char* user)
      : file_(std::string("lib") + name + ".so." + std::to_string(version)),
        handle_(dlopen(file_.c_str(), RTLD_NOW)) {
    if (handle_) return;
    fail<std::runtime_error>(user, " needs ", file_, ", which was not found; install CUDA ",
                             version, " or a PyTorch built for it");
  }

  template <class Function>
  Function* find(const char* name) const {
    if (void* symbol = dlsym(handle_, name)) return reinterpret_cast<Function*>(symbol);
    fail<std::runtime_error>(file_, " has no ", name);
  }

 private:
  std::string file_;
  void* handle_;
};

}  // namespace scifuse::cuda
