// The kernels of gpu.rs. Blocks have 128 threads.

extern "C" __global__ void multiply(unsigned rows, const unsigned* which, const unsigned* starts,
                                    const unsigned* columns, const double* values, const double* x, double* y) {
    unsigned row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    double sum = 0;
    for (unsigned at = starts[row]; at < starts[row + 1]; ++at) sum += values[at] * x[columns[at]];
    y[which[row]] = sum;
}

// A sum for each block, in a fixed order. Without `b` it adds up `a`.
extern "C" __global__ void dot(unsigned len, const double* a, const double* b, double* sums) {
    __shared__ double partial[128];
    double sum = 0;
    for (unsigned at = blockIdx.x * 128 + threadIdx.x; at < len; at += gridDim.x * 128) sum += b ? a[at] * b[at] : a[at];
    for (unsigned half = 64; half > 0; half /= 2) {
        partial[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x < half) sum += partial[threadIdx.x + half];
        __syncthreads();
    }
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// One of the updates that solver.rs lists.
extern "C" __global__ void update(unsigned len, unsigned how, double* y, const double* x, const double* top,
                                  const double* bottom) {
    unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= len) return;
    double ratio = *bottom == 0 ? 0 : *top / *bottom;
    y[at] = how == 0 ? y[at] + ratio * x[at] : how == 1 ? y[at] - ratio * x[at] : x[at] + ratio * y[at];
}
