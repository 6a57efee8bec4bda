// What the stand-in operators ask of the stand-in driver.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>

namespace simgpu {
bool paced();
// `name` must outlive the process. `modelled_ns` is used only when paced; `run` may be empty.
cudaError_t launch(cudaStream_t stream, const char* name, double modelled_ns,
                   std::function<void()> run);
// Waits for the current device, unseen by the profiler and allowed during a capture.
void drain();
}  // namespace simgpu
