#pragma once

#include <cstddef>

#include "scifuse/portable.h"

namespace scifuse {

// Cuts a workspace into arrays. Given no memory it only measures, so that one function both sizes
// a workspace and lays it out.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : base_(static_cast<std::byte*>(memory)) {
    if (base_) base_ += -reinterpret_cast<uint64_t>(base_) % kAlignment;
  }

  void* take_bytes(int64_t bytes) {
    std::byte* array = base_ ? base_ + used_ : nullptr;
    used_ += round_up(bytes, kAlignment);
    return array;
  }

  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

  int64_t used() const { return used_; }
  std::size_t bytes() const { return used_ == 0 ? 0 : used_ + kAlignment; }

 private:
  static constexpr int64_t kAlignment = 256;  // cuBLASLt's
  std::byte* base_;
  int64_t used_ = 0;
};

}  // namespace scifuse
