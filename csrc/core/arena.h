// One block of memory for the values inside a program. A value's place is used again once it is dead.
#pragma once

#include <map>
#include <memory>

#include "core/scratch.h"

namespace fusednorm {

class Arena {
 public:
  // The sizes of the values are known only as they are made. One that does not fit in `expected`
  // bytes gets memory of its own, and `needed` then tells the next run how much to ask for.
  explicit Arena(Index expected);
  ~Arena();

  void* allocate(Index bytes);
  void free(void* data);
  Index needed() const { return needed_; }

 private:
  using Block = std::unique_ptr<Scratch<char>>;

  struct Place {
    Index bytes;
    void* data;
    Block own;
  };

  Block block_;
  std::map<Index, Place> places_;  // By offset.
  Index needed_ = 0;
};

}  // namespace fusednorm
