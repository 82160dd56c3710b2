// Deposit matter on a field's nested stereographic grids, and interpolate their potential.
// cpu_fallback/field.py describes the layout and the equations.
#include "warp.cuh"

constexpr int REFINEMENT = 4;
constexpr double PI = 3.14159265358979323846;

struct Vector {
  double x, y, z;
};

struct Complex {
  double x, y;
};

INLINE Complex multiply(Complex a, Complex b) {
  return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x};
}

INLINE Vector rotate_vector(const double* axes, double x, double y, double z) {
  return {axes[0] * x + axes[1] * y + axes[2] * z, axes[3] * x + axes[4] * y + axes[5] * z,
          axes[6] * x + axes[7] * y + axes[8] * z};
}

// The cell that contains a coordinate, and the weights of the three nodes around it.
struct Cloud {
  i64 cell;
  double weights[3];
};

INLINE Cloud compute_cloud(double coordinate) {
  const double cell = floor(coordinate), t = coordinate - cell, u = 1 - t;
  return {(i64)cell, {0.5 * u * u, 0.5 + t * u, 0.5 * t * t}};
}

KERNEL deposit_points(const float* position, i64 count, const float* weights, int column_count,
                      double weight_scale, const double* axes, double spacing,
                      const i64* half_counts, int level_count, i64* sums) {
  const i64 point = get_thread_index();
  if (point >= count) return;
  const float* const row = position + 3 * point;
  const Vector p = rotate_vector(axes, row[0], row[1], row[2]);
  const double scale = 2 / (spacing * (sqrt(p.x * p.x + p.y * p.y + p.z * p.z) + p.z));
  double x = p.x * scale, y = p.y * scale;
  i64 start = 0;
  for (int level = 0; level < level_count; level++) {
    const i64 half_x = half_counts[2 * level], half_y = half_counts[2 * level + 1];
    const i64 stride = 2 * half_y + 2;
    if (fabs(x) < half_x && fabs(y) < half_y) {  // false at the observer and the antipode
      const Cloud along_x = compute_cloud(x), along_y = compute_cloud(y);
      start += (along_x.cell + half_x) * stride + along_y.cell + half_y;
      for (int column = 0; column < column_count; column++) {
#pragma unroll
        for (int a = 0; a < 3; a++) {
          const double weight =
              weights[point * column_count + column] * weight_scale * along_x.weights[a];
#pragma unroll
          for (int b = 0; b < 3; b++)
            atomicAdd((u64*)sums + (start + a * stride + b) * column_count + column,
                      (u64)(i64)floor(weight * along_y.weights[b] + 0.5));
        }
      }
      return;
    }
    x /= REFINEMENT, y /= REFINEMENT, start += (2 * half_x + 2) * stride;
  }
}

// The first of 6 nodes, and 120 times their weights for the derivatives of order 0 to 2.
struct Spline {
  i64 first;
  double value[6], slope[6], curvature[6];
};

// Sets the three nodes above (SIGN = 1) or below (-1) a point, `t` from the node on its other side.
template <int SIGN>
INLINE void set_half_spline(Spline& spline, double t) {
  constexpr int inner = SIGN > 0 ? 3 : 2, middle = inner + SIGN, outer = middle + SIGN;
  spline.value[inner] = 26 + t * (50 + t * (20 + t * (-20 + t * (-20 + t * 10))));
  spline.slope[inner] = SIGN * (50 + t * (40 + t * (-60 + t * (-80 + t * 50))));
  spline.curvature[inner] = 40 + t * (-120 + t * (-240 + t * 200));
  spline.value[middle] = 1 + t * (5 + t * (10 + t * (10 + t * (5 - t * 5))));
  spline.slope[middle] = SIGN * (5 + t * (20 + t * (30 + t * (20 - t * 25))));
  spline.curvature[middle] = 20 + t * (60 + t * (60 - t * 100));
  spline.value[outer] = t * t * t * t * t;
  spline.slope[outer] = SIGN * 5 * t * t * t * t;
  spline.curvature[outer] = 20 * t * t * t;
}

// `offset` is in spacings from the centre of `size` nodes.
INLINE Spline compute_spline(double offset, i64 size) {
  double coordinate = offset + 0.5 * (size - 1);
  coordinate = coordinate > 2 ? min(coordinate, size - 4.0) : 2.0;  // also replaces NaN
  const i64 node = (i64)coordinate;
  Spline spline;
  spline.first = node - 2;
  set_half_spline<-1>(spline, node + 1 - coordinate);
  set_half_spline<1>(spline, coordinate - node);
  return spline;
}

INLINE double sum_row(const double* row, const double (&weights)[6]) {
  return (row[0] * weights[0] + row[1] * weights[1] + row[2] * weights[2]) +
         (row[3] * weights[3] + row[4] * weights[4] + row[5] * weights[5]);
}

KERNEL add_coarse_level(const double* coarse, i64 coarse_rows, i64 coarse_columns, double* fine,
                        i64 rows, i64 columns) {
  const i64 node = get_thread_index();
  if (node >= rows * columns) return;
  const Spline x = compute_spline((node / columns - 0.5 * (rows - 1)) / REFINEMENT, coarse_rows);
  const Spline y =
      compute_spline((node % columns - 0.5 * (columns - 1)) / REFINEMENT, coarse_columns);
  double sum = 0;
#pragma unroll
  for (int a = 0; a < 6; a++)
    sum += x.value[a] * sum_row(coarse + (x.first + a) * coarse_columns + y.first, y.value);
  fine[node] += sum / (120 * 120);
}

KERNEL sample_potential(const double* coefficients, i64 rows, i64 columns,
                        const double* total_mass, const double* axes, double spacing,
                        const double* directions, i64 count, float* out) {
  const i64 ray = get_thread_index();
  if (ray >= count) return;
  const double u = directions[3 * ray], v = directions[3 * ray + 1];
  const Vector p = rotate_vector(axes, u, v, directions[3 * ray + 2]);
  const double stretch = 2 / max(1 + p.z, 0.5), scale = stretch / spacing;
  const Spline x = compute_spline(p.x * scale, rows), y = compute_spline(p.y * scale, columns);
  double dx = 0, dy = 0, dxx = 0, dxy = 0, dyy = 0;
#pragma unroll
  for (int a = 0; a < 6; a++) {
    const double* const row = coefficients + (x.first + a) * columns + y.first;
    const double value = sum_row(row, y.value), slope = sum_row(row, y.slope);
    dx += x.slope[a] * value, dxx += x.curvature[a] * value;
    dy += x.value[a] * slope, dxy += x.slope[a] * slope;
    dyy += x.value[a] * sum_row(row, y.curvature);
  }
  const double slope_unit = 1 / (120 * 120 * spacing), curvature_unit = slope_unit / spacing;
  const double monopole = *total_mass / (2 * PI);
  const Complex log_gradient = {-0.5 * p.x, -0.5 * p.y};
  const Complex connection =
      multiply(log_gradient, {dx * slope_unit + 0.5 * monopole * log_gradient.x,
                              dy * slope_unit + 0.5 * monopole * log_gradient.y});
  const double sine = sqrt(u * u + v * v);
  const Vector east = rotate_vector(axes, sine > 0 ? -v / sine : 0, sine > 0 ? u / sine : 1, 0);
  const double tilt = 0.5 * stretch * east.z;
  const Complex rotation = {stretch * (east.x - p.x * tilt), stretch * (p.y * tilt - east.y)};
  const Complex gradient = multiply(rotation, {dx * slope_unit + monopole * log_gradient.x,
                                               dy * slope_unit + monopole * log_gradient.y});
  const Complex shear =
      multiply(multiply(rotation, rotation), {0.5 * (dxx - dyy) * curvature_unit - connection.x,
                                              dxy * curvature_unit - connection.y});
  float* const result = out + 5 * ray;
  result[0] = gradient.x, result[1] = gradient.y;
  result[2] = 0.5 * ((dxx + dyy) * curvature_unit * stretch * stretch - monopole);
  result[3] = shear.x, result[4] = shear.y;
}
