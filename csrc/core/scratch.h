// Working memory, and the integer helpers that size it.
#pragma once

#include <cstring>
#include <memory>

#include "core/call.h"

namespace fusednorm {

// Elements in the widest vector of any target.
constexpr Index kMaxLanes = 16;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

enum class Fill { kZeros, kNothing };

// A table whose rows start on a cache line and are padded to whole vectors.
template <class T>
class Scratch {
 public:
  Scratch(Index rows, Index width, Fill fill = Fill::kZeros)
      : pitch_(round_up(width, kMaxLanes)),
        bytes_(bytes_for(rows, pitch_)),
        memory_(take_block(bytes_ + kLine - 1), {bytes_ + kLine - 1}),
        data_(reinterpret_cast<T*>(round_up(reinterpret_cast<Index>(memory_.get()), kLine))) {
    if (fill == Fill::kZeros) clear();
  }

  T* operator[](Index row) const { return data_ + row * pitch_; }
  Index pitch() const { return pitch_; }
  void clear() { std::memset(data_, 0, bytes_); }

 private:
  static std::size_t bytes_for(Index rows, Index pitch) {
    if (pitch > 0 && rows > (Index{1} << 56) / pitch) throw std::bad_alloc();
    return sizeof(T) * rows * pitch;
  }

  struct GiveBack {
    std::size_t bytes;
    void operator()(void* block) const { give_back_block(block, bytes); }
  };

  static constexpr Index kLine = 64;
  Index pitch_;
  std::size_t bytes_;
  std::unique_ptr<void, GiveBack> memory_;
  T* data_;
};

// Memory that a thread keeps from call to call, since fresh pages cost a fault each. What it holds
// stays valid until more is asked for.
class Workspace {
 public:
  template <class T>
  T* at_least(Index count) {
    const Index bytes = count * sizeof(T);
    if (!memory_ || size() < bytes) memory_ = std::make_unique<Scratch<char>>(1, bytes);
    return reinterpret_cast<T*>((*memory_)[0]);
  }

  Index size() const { return memory_ ? memory_->pitch() : 0; }  // In bytes.

 private:
  std::unique_ptr<Scratch<char>> memory_;
};

}  // namespace fusednorm
