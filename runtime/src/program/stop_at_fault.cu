// Ends a run on another library's stream. Nobody waits for that, so a fault stops the GPU as a failed assertion does.
extern "C" __global__ void stop_at_fault(const long long* status) {
  const long long code = status[0];
  if (code == 1) printf("symfuse: index %lld is out of range for an axis of size %lld\n", status[2], status[3]);
  if (code > 1) printf("symfuse: a check of the values failed at position %lld\n", status[2]);
  assert(code == 0);
}
