// The positions that an indexer chooses for each row, and how it finds them among the scores.
#pragma once

#include "fields.h"
#include "functions.h"

namespace kvbaton::ISA {

// An Indexer's `out`, as sparse_ops.py describes it.
struct Chosen {
  static Chosen from(const Fields& fields, const std::string& name) {
    const Tensor& found = fields.tensor(name);
    fields.require(found.dtype == Dtype::kInt32 && found.shape.size() == 2 && found.shape[1] > 0 && found.strides[1] == 1,
                   name + " is not an int32 row of positions for each token");
    return {static_cast<int32_t*>(found.data), found.shape[0], found.strides[0], static_cast<int>(found.shape[1])};
  }

  bool hold(size_t rows) const { return rows <= count; }
  int32_t* of(int row) const { return data + row * stride; }

  // The defaults stand for dense attention, where no token has more than `top_k` keys.
  int32_t* data = nullptr;
  size_t count = SIZE_MAX, stride = 0;
  int top_k = INT32_MAX;
};

// Returns integers that are in the order of the scores. Both zeros are one rank, and so are NaN and infinity.
INLINE Bits rank_of(Vec scores) {
  const Bits bits = (Bits)(scores == scores ? scores + 0.0f : splat(kInfinity));
  return bits ^ ((Bits)((Ints)bits >> 31) | 0x80000000u);
}

// Finds one row's `top_k` highest ranks by radix selection, which takes linear time whatever the ranks are.
// It settles the lowest chosen rank a digit at a time, from the top. Threads may work on different parts at once:
// for each digit, `count` every part and then `settle`; after the last, `write` every part.
class TopK {
 public:
  static constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

  TopK(const uint32_t* ranks, int keys, int top_k, int parts)
      : ranks_(ranks), split_(keys, ceil_div(keys, parts)), parts_(split_.count), wanted_(top_k) {}

  int parts() const { return split_.count; }

  // Counts the part's ranks by their next digit, if they begin with the digits that are settled.
  void count(int part) {
    int* counts = parts_[part].counts;
    std::fill_n(counts, kDigits, 0);
    const uint32_t lowest = lowest_, settled = ~uint64_t{0} << (shift_ + kDigitBits);
    const int shift = shift_;
    for (int key = split_.first(part), end = split_.first(part + 1); key < end; ++key) {
      const uint32_t rank = ranks_[key];
      counts[(rank >> shift) % kDigits] += (rank & settled) == lowest;
    }
  }

  void settle() {
    int digit = kDigits - 1;
    for (; total(digit) < wanted_; --digit) {
      wanted_ -= total(digit);
      for (Part& part : parts_) part.higher += part.counts[digit];
    }
    lowest_ |= uint32_t(digit) << shift_;
    if (shift_ == 0) share_out_ties(digit);
    shift_ -= kDigitBits;
  }

  // Writes the part's chosen positions to their places among the row's.
  void write(int part, int32_t* positions) const {
    positions += parts_[part].first_column;
    int ties = parts_[part].ties;
    const uint32_t lowest = lowest_;
    for (int key = split_.first(part), end = split_.first(part + 1); key < end; ++key) {
      if (ranks_[key] > lowest || (ranks_[key] == lowest && ties-- > 0)) *positions++ = key;
    }
  }

 private:
  struct alignas(kLineBytes) Part {
    int counts[kDigits];
    int higher;  // its ranks that are known to be above the lowest chosen one
    int ties;    // how many of its keys that have exactly that rank are chosen
    int first_column;
  };

  int total(int digit) const {
    int sum = 0;
    for (const Part& part : parts_) sum += part.counts[digit];
    return sum;
  }

  // Earlier parts have the lower positions, so they are served first.
  void share_out_ties(int last_digit) {
    int column = 0;
    for (Part& part : parts_) {
      part.ties = std::min(wanted_, part.counts[last_digit]);
      part.first_column = column;
      wanted_ -= part.ties;
      column += part.higher + part.ties;
    }
  }

  const uint32_t* ranks_;
  Parts split_;
  std::vector<Part> parts_;
  int wanted_;           // how many more to choose among the ranks that begin with the settled digits
  uint32_t lowest_ = 0;  // the settled digits
  int shift_ = 32 - kDigitBits;
};

}  // namespace kvbaton::ISA
