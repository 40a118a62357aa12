// Small blocks that a thread keeps for its next call. In a framework's fragmented heap, `malloc`
// takes about a microsecond for each, and a kernel needs dozens before its threads can start.
#pragma once

#include <cstddef>
#include <vector>

namespace fusednorm {

void* take_block(std::size_t bytes);
void give_back_block(void* block, std::size_t bytes) noexcept;

template <class T>
struct Pooled {
  using value_type = T;

  Pooled() = default;
  template <class Other> Pooled(const Pooled<Other>&) {}
  T* allocate(std::size_t count) { return static_cast<T*>(take_block(count * sizeof(T))); }
  void deallocate(T* block, std::size_t count) noexcept { give_back_block(block, count * sizeof(T)); }
  bool operator==(const Pooled&) const { return true; }
  bool operator!=(const Pooled&) const { return false; }
};

using Numbers = std::vector<double, Pooled<double>>;

}  // namespace fusednorm
