// Runs the calls that record.py wrote, and compares the results with the recorded ones. This
// carries the Python suite's verdict over to an architecture that has no framework at hand.
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

using Index = std::int64_t;
extern "C" const char* fusednorm_run(const char* signature, const Index* words, Index, Index);

std::ifstream file;

Index number() {
  Index value = 0;
  file.read(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

std::string bytes() {
  std::string value(number(), 0);
  file.read(value.data(), value.size());
  return value;
}

// By the codes of `DType`. The half types are compared as bits, which may differ by a rounding.
template <class T> bool close(const std::string& ours, const std::string& theirs, double share) {
  const T* a = reinterpret_cast<const T*>(ours.data());
  const T* b = reinterpret_cast<const T*>(theirs.data());
  const std::size_t count = ours.size() / sizeof(T);
  double largest = 1, error = 0;
  for (std::size_t i = 0; i < count; ++i) {
    largest = std::fmax(largest, std::fabs(double(b[i])));
    if (!(std::fabs(double(a[i]) - b[i]) <= error)) error = std::fabs(double(a[i]) - b[i]);
    if (std::isnan(error)) return false;
  }
  return share ? error <= share * largest : error <= 1;
}

int main(int argc, char** argv) {
  if (argc != 2) return std::puts("usage: replay FILE"), 2;
  file.open(argv[1], std::ios::binary);
  int calls = 0, wrong = 0;
  for (std::string signature; !(signature = bytes()).empty(); ++calls) {
    const Index inputs = number(), outputs = number();
    std::vector<std::string> recorded(inputs + outputs), held(inputs + outputs);
    std::vector<Index> words, dtypes;
    for (Index i = 0; i < inputs + outputs; ++i) {
      recorded[i] = bytes();
      held[i] = i < inputs ? recorded[i] : std::string(recorded[i].size(), 0);
      dtypes.push_back(number());
      const Index rank = number();
      words.insert(words.end(), {reinterpret_cast<Index>(held[i].data()), dtypes[i], rank});
      for (Index axis = 0; axis < rank; ++axis) words.push_back(number());
    }
    const char* problem = fusednorm_run(signature.c_str(), words.data(), inputs, outputs);
    for (Index i = inputs; i < inputs + outputs && !problem; ++i) {
      const bool same = dtypes[i] == 0   ? close<float>(held[i], recorded[i], 1e-4)
                        : dtypes[i] == 1 ? close<double>(held[i], recorded[i], 1e-10)
                        : dtypes[i] < 4  ? close<std::uint16_t>(held[i], recorded[i], 0)
                                         : held[i] == recorded[i];
      if (!same) problem = "an output differs";
    }
    if (problem) std::printf("%s: %s\n", signature.c_str(), problem), ++wrong;
  }
  std::printf("%d of %d calls differ\n", wrong, calls);
  return wrong || !calls;
}
