// Takes any kernel over tensors of any layout, on torch's threads, and sums shared gradients.
// It is compiled once. cpu_launch.py writes the words that describe a call.

#include "vectors.h"

namespace fused_act {
namespace {

constexpr int64 kChunk = 1024;   // elements, whose copies stay in L1
constexpr int64 kGrain = 16384;  // the fewest elements that pay for waking a thread
// ATen keeps this many on one thread, and so must we. A forked child hangs in OpenMP if its parent
// has used it, so an op that wakes threads where PyTorch's would not could hang either's code.
constexpr int64 kSerial = 32768;

using Task = void (*)(int64 begin, int64 end, void* context);
using ParallelFor = int (*)(int64 begin, int64 end, int64 grain, Task, void* context);

enum Dtype : int64 { kFloat16, kBFloat16, kFloat32, kFloat64 };
enum Sum : int64 { kNone, kOverRows, kAlongRows };

struct Header {
  Kernel kernel;
  ParallelFor parallel_for;
  int64 flushes, transposed, operands, tensors, scalars, dims;
  // Then `dims` sizes, a Layout for each tensor, `dims` strides for each, and the scalars' bits.
};

struct Layout {
  Dtype dtype;
  Sum sum;
  // The rows' sums go to `count` totals, `run` rows to each in turn. With 0, each row has its own.
  int64 run, count;

  int64 itemsize() const { return dtype == kFloat64 ? 8 : dtype == kFloat32 ? 4 : 2; }
};

int64 min(int64 a, int64 b) { return a < b ? a : b; }
int64 max(int64 a, int64 b) { return a > b ? a : b; }
int64 ceil_div(int64 a, int64 b) { return (a + b - 1) / b; }

// Calls `function` with an integer of that many bytes.
template <typename Function>
INLINE void with_element(int64 itemsize, Function function) {
  itemsize == 2 ? function(uint16{}) : itemsize == 4 ? function(uint32{}) : function(int64{});
}

template <typename Element>
INLINE void copy(char* __restrict to, int64 to_stride, const char* __restrict from,
                 int64 from_stride, int64 count) {
  constexpr int64 size = sizeof(Element);
  for (int64 i = 0; i < count; ++i) {
    write(to + i * to_stride * size, read<Element>(from + i * from_stride * size));
  }
}

// The constant strides let the compiler use vectors.
void gather(char* buffer, const char* from, int64 stride, int64 count, int64 itemsize) {
  with_element(itemsize, [&](auto element) {
    using Element = decltype(element);
    if (stride == 1) return copy<Element>(buffer, 1, from, 1, count);
    if (stride == 2) return copy<Element>(buffer, 1, from, 2, count);
    copy<Element>(buffer, 1, from, stride, count);
  });
}

void scatter(char* to, int64 stride, const char* buffer, int64 count, int64 itemsize) {
  with_element(itemsize, [&](auto element) {
    using Element = decltype(element);
    if (stride == 1) return copy<Element>(to, 1, buffer, 1, count);
    copy<Element>(to, stride, buffer, 1, count);
  });
}

void interleave(char* __restrict to, const char* even, const char* odd, int64 count,
                int64 itemsize) {
  with_element(itemsize, [&](auto element) {
    using Element = decltype(element);
    constexpr int64 size = sizeof(Element);
    for (int64 i = 0; i < count; ++i) {
      write(to + 2 * i * size, read<Element>(even + i * size));
      write(to + (2 * i + 1) * size, read<Element>(odd + i * size));
    }
  });
}

double total_of(const char* terms, int64 count) {
  Floats lanes{};
  int64 i = 0;
  for (; i + kLanes <= count; i += kLanes) lanes += read<Floats>(terms + 4 * i);
  double total = 0;
  for (; i < count; ++i) total += read<float>(terms + 4 * i);
  for (int lane = 0; lane < kLanes; ++lane) total += lanes[lane];
  return total;
}

void store_total(char* address, const Layout& layout, double total) {
  if (layout.dtype == kFloat64) return write(address, total);
  if (layout.dtype == kFloat32) return write(address, float(total));
  char lanes[sizeof(Shorts)];
  (layout.dtype == kFloat16 ? Float16::store : BFloat16::store)(lanes, splat(total));
  write(address, read<uint16>(lanes));
}

// Each thread has its own mode for subnormal numbers, which torch.set_flush_denormal sets in only
// one. This never takes an input for zero, and flushes results only if asked to.
struct SubnormalMode {
#if defined(__x86_64__)
  static constexpr uint32 kFlushesResults = 0x8000, kFlushesInputs = 0x40;
  const uint32 previous = __builtin_ia32_stmxcsr();

  explicit SubnormalMode(bool flushes) {
    __builtin_ia32_ldmxcsr((previous & ~(kFlushesResults | kFlushesInputs)) |
                           (flushes ? kFlushesResults : 0));
  }
  ~SubnormalMode() { __builtin_ia32_ldmxcsr(previous); }
#else
  explicit SubnormalMode(bool) {}  // Other processors are as fast with them.
#endif
};

// The last dimension is a row. A thread takes whole tiles, whose shape depends on nothing but the
// sizes if there are sums. So their order depends on neither the strides nor the threads.
class Traversal {
 public:
  Traversal(const int64* addresses, const int64* words)
      : call_(read<Header>(reinterpret_cast<const char*>(words))),
        addresses_(addresses),
        sizes_(words + sizeof(Header) / sizeof(int64)),
        layouts_(reinterpret_cast<const Layout*>(sizes_ + call_.dims)),
        strides_(reinterpret_cast<const int64*>(layouts_ + call_.tensors)),
        width_(sizes_[call_.dims - 1]) {
    for (int64 dim = 0; dim < call_.dims - 1; ++dim) rows_ *= sizes_[dim];
    // A transposed tensor's cache lines serve many rows.
    tile_width_ = min(width_, call_.transposed ? 64 : kChunk);
    tile_height_ = max(call_.transposed ? 32 : 1, kChunk / tile_width_);
    for (int64 i = 0; i < call_.tensors; ++i) {
      // Each band of rows has partial sums of its own, which must stay few.
      if (layouts_[i].sum != kOverRows) continue;
      tile_height_ = max(16, ceil_div(rows_, max(32, 128 * kChunk / width_)));
    }
    across_ = ceil_div(width_, tile_width_), down_ = ceil_div(rows_, tile_height_);
  }

  bool run() {
    double* partials[call_.tensors];
    int64 count = 0;
    for (int64 i = 0; i < call_.tensors; ++i) count += partials_of(i);
    auto* memory = static_cast<double*>(count ? __builtin_calloc(count, sizeof(double)) : nullptr);
    if (count && !memory) return false;
    for (int64 i = 0, at = 0; i < call_.tensors; at += partials_of(i++)) partials[i] = memory + at;
    partials_ = partials;

    const Task task = [](int64 begin, int64 end, void* self) {
      static_cast<Traversal*>(self)->run_tiles(begin, end);
    };
    const int64 tiles = across_ * down_, tile = tile_width_ * min(rows_, tile_height_);
    const int64 grain = rows_ * width_ <= kSerial ? tiles : ceil_div(kGrain, tile);
    const bool ran = call_.parallel_for(0, tiles, grain, task, this) == 0;
    for (int64 i = 0; i < call_.tensors; ++i) {
      if (layouts_[i].sum != kNone) add_up(i);
    }
    __builtin_free(memory);
    return ran;
  }

 private:
  int64 partials_of(int64 tensor) const {
    const Sum sum = layouts_[tensor].sum;
    return sum == kOverRows ? down_ * width_ : sum == kAlongRows ? rows_ * across_ : 0;
  }

  int64 column_stride(int64 tensor) const { return strides_[(tensor + 1) * call_.dims - 1]; }

  char* address_of(int64 tensor, int64 row, int64 column) const {
    const int64* strides = strides_ + tensor * call_.dims;
    int64 offset = column * column_stride(tensor);
    for (int64 dim = call_.dims - 2; dim > 0; row /= sizes_[dim--]) {
      offset += row % sizes_[dim] * strides[dim];
    }
    offset += row * strides[0];
    return reinterpret_cast<char*>(addresses_[tensor]) + offset * layouts_[tensor].itemsize();
  }

  void run_tiles(int64 begin, int64 end) const {
    const SubnormalMode mode(call_.flushes);
    float scalars[call_.scalars + 1];
    const int64* bits = strides_ + call_.tensors * call_.dims;
    for (int64 i = 0; i < call_.scalars; ++i) {
      const int word = bits[i];
      scalars[i] = read<float>(reinterpret_cast<const char*>(&word));
    }
    alignas(64) Buffer buffers[call_.tensors];
    for (int64 band = begin / across_, block = begin % across_; begin < end; ++begin) {
      const int64 column = block * tile_width_, count = min(tile_width_, width_ - column);
      for (int64 row = band * tile_height_; row < min(rows_, (band + 1) * tile_height_); ++row) {
        run_chunk(row, column, count, scalars, buffers);
      }
      if (++block == across_) block = 0, ++band;
    }
  }

  // Padded, so that the buffers do not compete for the same sets of the cache.
  using Buffer = char[kChunk * sizeof(double) + 320];

  // Whatever is not whole, dense vectors goes through a buffer.
  void run_chunk(int64 row, int64 column, int64 count, const float* scalars,
                 Buffer* buffers) const {
    Stream streams[call_.tensors];
    char* places[call_.tensors];
    const bool is_whole = count % kWhole == 0;
    for (int64 i = 0; i < call_.tensors; ++i) {
      const bool is_summed = layouts_[i].sum != kNone;
      const int64 itemsize = is_summed ? 4 : layouts_[i].itemsize(), stride = column_stride(i);
      places[i] = address_of(i, row, column);
      const bool is_direct = is_whole && stride == 1 && !is_summed;
      streams[i] = {is_direct ? places[i] : buffers[i], kLanes * itemsize};
      if (is_direct || i >= call_.operands) continue;
      if (stride == 0) {
        gather(buffers[i], places[i], 0, kWhole, itemsize);
        streams[i].step = 0;
      } else {
        gather(buffers[i], places[i], stride, count, itemsize);
        __builtin_memset(buffers[i] + count * itemsize, 0, kWhole * sizeof(double) * !is_whole);
      }
    }
    call_.kernel(streams, scalars, ceil_div(count, kWhole) * (kWhole / kLanes));
    for (int64 i = call_.operands; i < call_.tensors; ++i) {
      const int64 itemsize = layouts_[i].itemsize(), stride = column_stride(i);
      if (layouts_[i].sum == kOverRows) {
        double* sums = partials_[i] + row / tile_height_ * width_ + column;
        for (int64 j = 0; j < count; ++j) sums[j] += read<float>(buffers[i] + 4 * j);
      } else if (layouts_[i].sum == kAlongRows) {
        partials_[i][row * across_ + column / tile_width_] = total_of(buffers[i], count);
      } else if (stride == 2 && i + 1 < call_.tensors && places[i + 1] == places[i] + itemsize) {
        interleave(places[i], buffers[i], buffers[i + 1], count, itemsize);
        ++i;
      } else if (streams[i].address != places[i]) {
        scatter(places[i], stride, buffers[i], count, itemsize);
      }
    }
  }

  void add_up(int64 tensor) const {
    const Layout& layout = layouts_[tensor];
    double* partials = partials_[tensor];
    if (layout.sum == kOverRows) {
      for (int64 band = 1; band < down_; ++band) {
        for (int64 j = 0; j < width_; ++j) partials[j] += partials[band * width_ + j];
      }
      for (int64 j = 0; j < width_; ++j) store_total(address_of(tensor, 0, j), layout, partials[j]);
      return;
    }
    const int64 totals = layout.count ? layout.count : rows_, run = layout.run * across_;
    for (int64 index = 0; index < totals; ++index) {
      double total = 0;
      for (int64 start = index * run; start < rows_ * across_; start += totals * run) {
        for (int64 j = start; j < start + run; ++j) total += partials[j];
      }
      char* first = reinterpret_cast<char*>(addresses_[tensor]);
      store_total(first + index * layout.itemsize(), layout, total);
    }
  }

  const Header call_;
  const int64 *addresses_, *sizes_;
  const Layout* layouts_;
  const int64* strides_;
  const int64 width_;
  int64 rows_ = 1, tile_width_, tile_height_, across_, down_;
  double** partials_ = nullptr;
};

}  // namespace

extern "C" int fused_act_traverse(const int64* addresses, const int64* words) {
  return !Traversal(addresses, words).run();
}

}  // namespace fused_act
