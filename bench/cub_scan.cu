// CUB's scan, as a peer for bench/gpu.py. With null scratch, it only sets scratch_bytes.

#include <cub/device/device_scan.cuh>

extern "C" int cub_cumsum(void* scratch, size_t* scratch_bytes, const float* input, float* output,
                          int count, cudaStream_t stream) {
  return cub::DeviceScan::InclusiveSum(scratch, *scratch_bytes, input, output, count, stream);
}
