// The CPU Sinkhorn.
//
// A task owns a band of an image's rows, and sweeps every point whose window meets that band.
// Usually the band is the whole image. With fewer images than threads, a large image is cut into
// bands that meet at a barrier after each iteration. A cell adds up its points in the same order
// either way, so the bits don't depend on the thread count.

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <new>
#include <numeric>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "common/cpu.h"
#include "sinkhorn/simd.h"
#include "sinkhorn/sinkhorn.h"

namespace hmstunet {
namespace {

constexpr int kPointsPerBand = 512;  // Below this, the barriers cost more than a band saves.

// A window's corners underflow, and many x86 cores take a hundred cycles over a subnormal.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }

 private:
  const unsigned saved = _mm_getcsr();
#endif
};

// What the bands of one image share.
struct Image {
  const SinkhornProblem& p;
  const int index, count;
  const float* points;
  const Axis x, y;
  const int chunks;
  const int64_t pitch;  // Leaves room for the padding of the last window in a row.
  float mass;
  std::vector<float> v[2];  // Iterations alternate, so one barrier in each is enough.
  std::vector<double> costs;

  Image(const SinkhornProblem& p, int index)
      : p(p),
        index(index),
        count(p.offsets[index + 1] - p.offsets[index]),
        points(p.points + 2 * p.offsets[index]),
        x(p.width, p.stride, p.reg),
        y(p.height, p.stride, p.reg),
        chunks(ceil_div(x.window, kChunk)),
        pitch(p.width - x.window + chunks * kChunk),
        v{std::vector<float>(p.height * pitch), std::vector<float>(p.height * pitch)},
        costs(count) {
    mass = std::reduce(p.density + cell(0), p.density + cell(p.height), 0.0);
  }

  // Where a row of this image starts in `density` and `beta`.
  int64_t cell(int row) const { return (int64_t(index) * p.height + row) * p.width; }

  void finish() const { p.cost[index] = std::accumulate(costs.begin(), costs.end(), 0.0); }
};

class Band {
 public:
  Band(Image& image, int top, int bottom) : image(image), top(top), bottom(bottom) {
    const SinkhornProblem& p = image.p;
    const Axis &x = image.x, &y = image.y;
    // `sums` covers every row that this band's points reach; only its own rows are complete.
    first_row = std::max(top - y.window + 1, 0);
    sums.resize((std::min(bottom + y.window - 1, p.height) - first_row) * image.pitch);
    b.resize((bottom - top) * image.pitch);
    for (int row = top; row < bottom; ++row) {
      const float* density = p.density + image.cell(row);
      float* target = &b[(row - top) * image.pitch];
      for (int column = 0; column < p.width; ++column) {
        target[column] = density[column] / (image.mass + kMassEps);
      }
    }

    // Labels come in the order of clicking, so neighbours in the list share cells, and each
    // would wait for the last one's stores. A stride that is coprime to the count parts them.
    int64_t step = image.count * 0.382 + 1;
    while (std::gcd(step, int64_t(image.count)) > 1) ++step;
    const float reg = p.reg;
    auto factor = [reg](float d2) { return d2 > kUnderflow * reg ? 0.f : std::exp(-d2 / reg); };
    for (int64_t i = 0; i < image.count; ++i) {
      const int point = i * step % image.count;
      const float px = image.points[2 * int64_t(point)], py = image.points[2 * int64_t(point) + 1];
      const int x0 = x.origin(px), y0 = y.origin(py);
      if (y0 < first_row || y0 >= bottom) continue;
      members.push_back(point);
      corners.push_back((y0 - first_row) * image.pitch + x0);
      for (int c = 0; c < image.chunks * kChunk; ++c) {
        factors.push_back(c < x.window ? factor(x.squared_distance(px, x0 + c)) : 0.f);
      }
      for (int r = 0; r < y.window; ++r) factors.push_back(factor(y.squared_distance(py, y0 + r)));
    }
    u.resize(members.size() + kChunk);
  }

  // Calls `barrier` whenever the other bands' rows of v are needed.
  template <class Barrier>
  void solve(Barrier barrier) {
    [[maybe_unused]] const FlushSubnormals flush;
    SweepPoints* sweep_points = FOR_THIS_CPU(sweep_points);
    SweepCells* sweep_cells = FOR_THIS_CPU(sweep_cells);
    const int64_t pitch = image.pitch;
    const Windows windows{int(members.size()), image.y.window, image.chunks, pitch,
                          corners.data(),      factors.data()};
    const float a = 1.f / image.count;
    float* v = nullptr;
    sweep_points(windows, a, nullptr, u.data(), sums.data());
    for (int iteration = 0; iteration < image.p.iterations; ++iteration) {
      v = image.v[iteration % 2].data();
      sweep_cells(b.size(), b.data(), sums.data() + (top - first_row) * pitch, v + top * pitch);
      barrier();
      sweep_points(windows, a, v + first_row * pitch, u.data(), sums.data());
    }
    report(v);
  }

 private:
  void report(const float* v) const {
    const SinkhornProblem& p = image.p;
    const Axis &x = image.x, &y = image.y;
    for (int row = top; row < bottom; ++row) {
      float* beta = p.beta + image.cell(row);
      for (int column = 0; column < p.width; ++column) {
        beta[column] = potential(v[row * image.pitch + column], p.reg);
      }
    }
    const int64_t columns = image.chunks * kChunk;
    for (size_t i = 0; i < members.size(); ++i) {
      const float* point = image.points + 2 * int64_t(members[i]);
      const int x0 = x.origin(point[0]), y0 = y.origin(point[1]);
      if (y0 < top) continue;  // The band above reports this one.
      const float *kx = &factors[i * (columns + y.window)], *ky = kx + columns;
      float cost = 0;
      for (int r = 0; r < y.window; ++r) {
        const float* row = v + (y0 + r) * image.pitch + x0;
        float mass = 0, moment = 0;
        for (int c = 0; c < x.window; ++c) {
          mass += kx[c] * row[c];
          moment += kx[c] * row[c] * x.squared_distance(point[0], x0 + c);
        }
        cost += ky[r] * moment + ky[r] * y.squared_distance(point[1], y0 + r) * mass;
      }
      const auto is_zero = [&](float dx, float dy) {
        return std::max(dx * dx, dy * dy) > kUnderflow * float(p.reg);
      };
      image.costs[members[i]] = double(u[i]) * cost + lost_cost(x, y, p.reg, point[0], point[1],
                                                                u[i], v, image.pitch, is_zero);
    }
  }

  Image& image;
  const int top, bottom;
  int first_row;
  std::vector<int> members;
  std::vector<int64_t> corners;
  std::vector<float> factors, u, b, sums;
};

// Cuts the rows so that each band starts about as many windows.
void solve_in_bands(const SinkhornProblem& p, int index, int threads) {
  Image image(p, index);
  std::vector<int> origins(image.count);
  for (int64_t i = 0; i < image.count; ++i) origins[i] = image.y.origin(image.points[2 * i + 1]);
  std::sort(origins.begin(), origins.end());
  const int wanted = std::min(threads, image.count / kPointsPerBand);
  std::vector<Band> bands;
  for (int band = 1, top = 0; band <= wanted; ++band) {
    const int bottom = band == wanted
                           ? p.height
                           : origins[int64_t(image.count) * band / wanted] + image.y.window / 2;
    if (bottom > top) bands.emplace_back(image, top, bottom), top = bottom;
  }

  bool enough_threads = true;
#pragma omp parallel num_threads(threads)
  {
    const auto barrier = [] {
#pragma omp barrier
    };
    const size_t thread = omp_get_thread_num();
    if (size_t(omp_get_num_threads()) < bands.size()) {
      if (thread == 0) enough_threads = false;  // OMP_THREAD_LIMIT or OMP_DYNAMIC can do this.
    } else if (thread < bands.size()) {
      bands[thread].solve(barrier);
    } else {
      for (int iteration = 0; iteration < p.iterations; ++iteration) barrier();
    }
  }
  if (!enough_threads) Band(image, 0, p.height).solve([] {});
  image.finish();
}

}  // namespace

void sinkhorn_cpu(const SinkhornProblem& p, int threads) {
  const auto count = [&](int image) { return p.offsets[image + 1] - p.offsets[image]; };
  const int64_t cells = int64_t(p.height) * p.width, total = p.offsets[p.batch] - p.offsets[0];
  std::vector<int> whole;
  for (int image = 0; image < p.batch; ++image) {
    if (count(image) == 0) {
      std::fill_n(p.beta + image * cells, cells, 0.f);
      p.cost[image] = 0;
    } else if (count(image) >= 2 * kPointsPerBand && count(image) * threads > 1.5 * total) {
      solve_in_bands(p, image, threads);  // Far over one thread's share of the batch.
    } else {
      whole.push_back(image);
    }
  }
  std::sort(whole.begin(), whole.end(), [&](int a, int b) { return count(a) > count(b); });

  std::atomic<bool> out_of_memory = false;  // An exception must not leave a parallel region.
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (whole.size() > 1)
  for (size_t i = 0; i < whole.size(); ++i) {
    try {
      Image image(p, whole[i]);
      Band(image, 0, p.height).solve([] {});
      image.finish();
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  }
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace hmstunet
