// The radial layer of each transformed copy of a particle, as in cpu_fallback/copies.py: a thread
// per particle and copy. The distance is float64, since it decides the slice on both backends.
#include "warp.cuh"

typedef unsigned short u16;

constexpr int LAYERS_PER_LENGTH = 2, OUTSIDE = 0x7FFF, UNDECIDED = 0x8000;

KERNEL find_layers(const real* position, const double* shifts, int has_seams, const real* anchors,
                   const double* rotations, const double* seams, u32 copy_count, i64 count,
                   const double* edges, const int* intervals, const int* first_layers,
                   const u16* directions, float scale, float x_offset, float y_offset,
                   int last_step, int x_size, int y_size, u16* layers) {
  const i64 pair = get_thread_index();
  if (pair >= count) return;
  const i64 row = (u32)pair / copy_count;
  const u32 copy = (u32)pair % copy_count;
  const real* const point = position + 3 * row;
  const double* const shift = shifts + 3 * copy;
  float x = point[0] + shift[0], y = point[1] + shift[1], z = point[2] + shift[2];
  // Products of float32 values are exact in float64, so a fused multiply-add changes nothing.
  if (has_seams) {
    const real* const anchor = anchors + 3 * row;
    const float a = anchor[0] + shift[0], b = anchor[1] + shift[1], c = anchor[2] + shift[2];
    const double square = (double)a * a + (double)b * b + (double)c * c;
    const double inner = seams[2 * copy], outer = seams[2 * copy + 1];
    if ((inner > 0 && square < inner * inner) || square >= outer * outer) {
      layers[pair] = OUTSIDE;
      return;
    }
    const double* const r = rotations + 9 * copy;
    const double u = x, v = y, w = z;
    x = r[0] * u + r[1] * v + r[2] * w;
    y = r[3] * u + r[4] * v + r[5] * w;
    z = r[6] * u + r[7] * v + r[8] * w;
  }
  const double distance = sqrt((double)x * x + (double)y * y + (double)z * z);
  int interval = intervals[min((int)(distance * LAYERS_PER_LENGTH), last_step)];
  while (distance >= edges[interval + 1]) interval++;
  int layer = first_layers[interval] + (int)((distance - edges[interval]) * LAYERS_PER_LENGTH);
  if (layer >= OUTSIDE) {
    layer = OUTSIDE;
  } else if (scale != 0) {
    const float norm = fabsf(x) + fabsf(y) + fabsf(z), factor = scale / max(norm, 1e-20f);
    const int i = min(max((int)(x * factor + x_offset), 0), x_size - 1);
    const int j = min(max((int)(y * factor + y_offset), 0), y_size - 1);
    layer |= norm > 1e-20f ? directions[((z < 0) * x_size + i) * y_size + j] : UNDECIDED;
  }
  layers[pair] = layer;
}
