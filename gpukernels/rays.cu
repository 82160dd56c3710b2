// Trace rays through lens planes, and find images. cpu_fallback/rays.py describes the state.
#include "warp.cuh"

constexpr int BLOCK_WIDTH = 16, BLOCK_SIZE = BLOCK_WIDTH * BLOCK_WIDTH, STATE_SIZE = 12;
constexpr int FIELD_COUNT = 5, MAX_ITERATIONS = 100;
constexpr double PI = 3.141592653589793, TOLERANCE = 2e-3, MIN_EIGENVALUE = 0.05;

struct Vector {
  double x, y, z;
};
struct Pair {
  double x, y;
};
struct Axes {
  Vector east, north;
};

INLINE Vector operator+(Vector a, Vector b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
INLINE Vector operator*(double a, Vector b) { return {a * b.x, a * b.y, a * b.z}; }
INLINE double dot(Vector a, Vector b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
INLINE double get_length(double x, double y) { return sqrt(x * x + y * y); }
INLINE double clamp(double value, double high) { return fmin(fmax(value, 0.0), high); }

INLINE Vector load_row(const double* vectors, i64 row) {
  return {vectors[3 * row], vectors[3 * row + 1], vectors[3 * row + 2]};
}

INLINE void store_row(double* vectors, i64 row, Vector value) {
  vectors[3 * row] = value.x, vectors[3 * row + 1] = value.y, vectors[3 * row + 2] = value.z;
}

INLINE Vector to_grid(const double* frame, Vector v) {
  return {dot(load_row(frame, 0), v), dot(load_row(frame, 1), v), dot(load_row(frame, 2), v)};
}

INLINE Vector from_grid(const double* frame, Vector v) {
  return v.x * load_row(frame, 0) + v.y * load_row(frame, 1) + v.z * load_row(frame, 2);
}

// Returns the unit vector at the offset (x, y) in the tangent plane of `direction`.
INLINE Vector displace(Vector direction, Axes axes, double x, double y) {
  return 1 / sqrt(1 + x * x + y * y) * (direction + x * axes.east + y * axes.north);
}

// A pole has the axes of longitude 0.
INLINE Axes compute_axes(Vector v) {
  const double radius = get_length(v.x, v.y);
  const double cosine = radius > 0 ? v.x / radius : 1, sine = radius > 0 ? v.y / radius : 0;
  return {{-sine, cosine, 0}, {-v.z * cosine, -v.z * sine, radius}};
}

// Returns the cosine and sine of the angle from `axes` to those of a nearby `direction`.
INLINE Pair compute_rotation(Vector direction, Axes axes) {
  const Vector east = {-direction.y, direction.x == 0 && direction.y == 0 ? 1 : direction.x, 0};
  const double cosine = dot(east, axes.east), sine = dot(east, axes.north);
  const double scale = 1 / sqrt(cosine * cosine + sine * sine + 1e-300);
  return {cosine * scale, sine * scale};
}

template <class T>
INLINE void rotate_shear(T& first, T& second, T cosine, T sine) {
  const T along = cosine * cosine - sine * sine, across = 2 * cosine * sine, original = first;
  first = original * along - second * across;
  second = original * across + second * along;
}

// Computes Lagrange's weights of the nodes -2 to 3, at a point `t` past node 0.
INLINE void compute_weights(float t, float (&weights)[6]) {
  const float low = (t + 2) * (t + 1), middle = t * (t - 1), high = (t - 2) * (t - 3);
  weights[0] = -1.f / 120 * (t + 1) * (middle * high);
  weights[1] = 1.f / 24 * (t + 2) * (middle * high);
  weights[2] = -1.f / 12 * (t - 1) * (low * high);
  weights[3] = 1.f / 12 * t * (low * high);
  weights[4] = -1.f / 24 * (t - 3) * (low * middle);
  weights[5] = 1.f / 120 * (t - 2) * (low * middle);
}

KERNEL sample_rings(const float* values, i64 ring_count, i64 column_count, i64 first_ring,
                    double spacing, const double* directions, i64 count, float* result) {
  const i64 index = get_thread_index();
  if (index >= count) return;
  const Vector v = load_row(directions, index);
  const double colatitude = atan2(get_length(v.x, v.y), v.z);
  const double row = clamp(colatitude / spacing - (first_ring + 2.5), ring_count - 6.0);
  const double longitude = v.x == 0 && v.y == 0 ? 0 : atan2(v.y, v.x);
  const double column = clamp((longitude + PI) / spacing + 1, column_count - 7.0);
  float row_weights[6], column_weights[6], totals[FIELD_COUNT] = {};
  compute_weights(row - (i64)row, row_weights);
  compute_weights(column - (i64)column, column_weights);
  const float* first = values + ((i64)row * column_count + (i64)column) * FIELD_COUNT;
#pragma unroll
  for (int j = 0; j < 6; j++)
#pragma unroll
    for (int i = 0; i < 6; i++)
#pragma unroll
      for (int field = 0; field < FIELD_COUNT; field++)
        totals[field] += row_weights[j] * column_weights[i] *
                         first[(j * column_count + i) * FIELD_COUNT + field];
#pragma unroll
  for (int field = 0; field < FIELD_COUNT; field++)
    result[index * FIELD_COUNT + field] = totals[field];
}

// `corners` and `state` start at the first block.
KERNEL locate_rays(const double* frame, const int* corners, const double* row_angles,
                   const double* column_angles, const float* state, i64 count,
                   double inverse_distance, double coupling, double* directions, float* rotations) {
  const i64 ray = get_thread_index();
  if (ray >= count) return;
  const int* corner = corners + 2 * (ray / BLOCK_SIZE);
  const double* latitude = row_angles + 2 * (corner[0] + ray % BLOCK_SIZE / BLOCK_WIDTH);
  const double* longitude = column_angles + 2 * (corner[1] + ray % BLOCK_WIDTH);
  const Vector meridian = from_grid(frame, {longitude[0], longitude[1], 0});
  const Vector pole = load_row(frame, 2);
  const Axes axes = {from_grid(frame, {-longitude[1], longitude[0], 0}),
                     -latitude[1] * meridian + latitude[0] * pole};
  const float* values = state + ray * STATE_SIZE;
  const Vector direction = displace(latitude[0] * meridian + latitude[1] * pole, axes,
                                    coupling * (values[0] + inverse_distance * values[6]),
                                    coupling * (values[1] + inverse_distance * values[7]));
  const Pair rotation = compute_rotation(direction, axes);
  store_row(directions, ray, direction);
  rotations[2 * ray] = rotation.x, rotations[2 * ray + 1] = rotation.y;
}

KERNEL deflect_rays(float* state, const float* derivatives, const float* rotations, i64 count,
                    float inverse_distance, float coupling, float constant_weight,
                    float slope_weight) {
  const i64 ray = get_thread_index();
  if (ray >= count) return;
  float* values = state + ray * STATE_SIZE;
  const float* field = derivatives + ray * FIELD_COUNT;
  const float cosine = rotations[2 * ray], sine = rotations[2 * ray + 1], kappa = field[2];
  float gamma1 = field[3], gamma2 = field[4];
  rotate_shear(gamma1, gamma2, cosine, sine);
  const float xx = coupling * (values[2] + inverse_distance * values[8]) + 1;
  const float xy = coupling * (values[3] + inverse_distance * values[9]);
  const float yx = coupling * (values[4] + inverse_distance * values[10]);
  const float yy = coupling * (values[5] + inverse_distance * values[11]) + 1;
  const float terms[6] = {
      cosine * field[0] - sine * field[1],  sine * field[0] + cosine * field[1],
      (kappa + gamma1) * xx + gamma2 * yx,  (kappa + gamma1) * xy + gamma2 * yy,
      gamma2 * xx + (kappa - gamma1) * yx,  gamma2 * xy + (kappa - gamma1) * yy};
#pragma unroll
  for (int k = 0; k < 6; k++) {
    values[k] += constant_weight * terms[k];
    values[6 + k] += slope_weight * terms[k];
  }
}

// Computes the six values at `v`, in the grid's frame. A missing ray contributes 0.
INLINE void interpolate_state(const int* block_indices, int block_rows, int block_columns,
                              double spacing, const float* state, Vector v, float inverse_distance,
                              float (&values)[6]) {
  const double row_count = BLOCK_WIDTH * block_rows, column_count = BLOCK_WIDTH * block_columns;
  const double longitude = v.x == 0 && v.y == 0 ? 0 : atan2(v.y, v.x);
  const double latitude = atan2(v.z, get_length(v.x, v.y));
  const double row = clamp(latitude / spacing + (row_count - 5) / 2, row_count - 6);
  const double column = clamp(longitude / spacing + (column_count - 5) / 2, column_count - 6);
  float row_weights[6], column_weights[6];
  compute_weights(row - (int)row, row_weights);
  compute_weights(column - (int)column, column_weights);
#pragma unroll
  for (int k = 0; k < 6; k++) values[k] = 0;
#pragma unroll
  for (int j = 0; j < 6; j++)
#pragma unroll
    for (int i = 0; i < 6; i++) {
      const u32 y = (u32)row + j, x = (u32)column + i;
      const i64 block = block_indices[(i64)(y / BLOCK_WIDTH) * block_columns + x / BLOCK_WIDTH];
      if (block < 0) continue;
      const i64 index = block * BLOCK_SIZE + y % BLOCK_WIDTH * BLOCK_WIDTH + x % BLOCK_WIDTH;
      const float* ray = state + index * STATE_SIZE;
#pragma unroll
      for (int k = 0; k < 6; k++)
        values[k] += row_weights[j] * column_weights[i] * (ray[k] + inverse_distance * ray[6 + k]);
    }
}

// Returns Newton's step for the residual (x, y), with a positive definite Jacobian.
INLINE Pair compute_step(const float (&values)[6], double x, double y) {
  double xx = values[2], xy = values[3], yx = values[4], yy = values[5];
  const double smallest = 1 + (xx + yy) / 2 - get_length(xx - yy, xy + yx) / 2;
  const double diagonal = 1 + fmax(MIN_EIGENVALUE - smallest, 0.0);
  xx += diagonal, yy += diagonal;
  const double scale = 1 / (xx * yy - xy * yx);
  return {(xy * y - yy * x) * scale, (yx * x - xx * y) * scale};
}

KERNEL find_images(const double* frame, const int* block_indices, int block_rows,
                   int block_columns, double spacing, const float* state, const double* directions,
                   const double* inverse_distances, const float* derivatives,
                   const double* weights, i64 count, double coupling, int is_observed,
                   double* images, float* result) {
  const i64 row = get_thread_index();
  if (row >= count) return;
  const float* field = derivatives + row * FIELD_COUNT;
  const Vector source = load_row(directions, row);
  const double weight = weights[row];
  const Vector target =
      to_grid(frame, displace(source, compute_axes(source), weight * field[0], weight * field[1]));
  Vector image = is_observed ? to_grid(frame, source) : target;
  Axes axes;
  Pair previous = {0, 0};
  double max_step = PI;
  float values[6];
  for (int iteration = 0; iteration < MAX_ITERATIONS; iteration++) {
    axes = compute_axes(image);
    interpolate_state(block_indices, block_rows, block_columns, spacing, state, image,
                      inverse_distances[row], values);
    if (is_observed) break;
    const double inverse_cosine = 1 / fmax(dot(target, image), 0.5);
    const double x = values[0] - inverse_cosine * dot(target, axes.east);
    const double y = values[1] - inverse_cosine * dot(target, axes.north);
    const Pair step = compute_step(values, x, y);
    const double length = get_length(step.x, step.y);
    // A reversal means that the last step passed the minimum.
    if (step.x * previous.x + step.y * previous.y < 0)
      max_step = 0.7 * get_length(previous.x, previous.y);
    const double limit = fmin(max_step, fmax(2 * get_length(x, y), spacing));
    const double scale = length > limit ? limit / length : 1;
    previous = {scale * step.x, scale * step.y};
    max_step *= 1.2;
    image = displace(image, axes, previous.x, previous.y);
    if (length < TOLERANCE * spacing) break;
  }
  image = is_observed ? source : from_grid(frame, image);
  store_row(images, row, image);
  Pair turn = compute_rotation(image, {from_grid(frame, axes.east), from_grid(frame, axes.north)});
  const double xx = values[2], xy = values[3], yx = values[4], yy = values[5];
  const double kappa = -(xx + yy) / 2, rotation = (xy - yx) / 2;
  double gamma1 = (yy - xx) / 2, gamma2 = -(xy + yx) / 2, shear1 = field[3], shear2 = field[4];
  rotate_shear(gamma1, gamma2, turn.x, -turn.y);
  turn = compute_rotation(image, compute_axes(source));
  rotate_shear(shear1, shear2, turn.x, -turn.y);
  // The own plane multiplies the Jacobian by 1 - U, where U has the parts (k, g1, g2).
  const double k = weight * field[2], g1 = weight * shear1, g2 = weight * shear2;
  result[row] = kappa + k - coupling * (k * kappa + g1 * gamma1 + g2 * gamma2);
  result[count + row] = gamma1 + g1 - coupling * (k * gamma1 + g1 * kappa + g2 * rotation);
  result[2 * count + row] = gamma2 + g2 - coupling * (k * gamma2 + g2 * kappa - g1 * rotation);
  result[3 * count + row] = rotation - coupling * (k * rotation + g2 * gamma1 - g1 * gamma2);
  result[4 * count + row] = shear1, result[5 * count + row] = shear2;
}
