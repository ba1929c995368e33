// The setup kernel: turns the caller's group description into a Plan and, for CUTLASS's stock grouped kernel, into
// its problem-size and argument arrays. Bad sizes are clamped into disjoint ranges and reported.
#include "plan_writer.cuh"
#include "portable_arguments.cuh"
#include "scale_transpose.cuh"
#include "weight_prefetch.cuh"

namespace moe_gemm {

enum class Form : int { kSizes, kOffsets, kSpans, kPadded };

struct SetupParams {
  Integers values, starts;
  Plan plan;
  PortableRequest portable;
  WeightPrefetch prefetch;
  ScaleTranspose transpose;  // by the blocks after the first
  ErrorRecord* errors;
  Form form;
  int rows, capacity;
};

__device__ inline int64_t clamped(int64_t value, int64_t limit) {
  return value < 0 ? 0 : value > limit ? limit : value;
}

// Reads kPlanThreads groups at a time, in order. The whole block calls next().
class GroupReader {
  const SetupParams& p;
  RunningScan<Sum> sizes;
  RunningScan<Max> ends;

 public:
  struct Group {
    Span span;
    int gap_start;  // where the rows of earlier groups end
    bool bad;
    int64_t given_start, given_value;
  };

  __device__ explicit GroupReader(const SetupParams& p) : p(p) {}

  __device__ int end() const { return int(p.form == Form::kSizes ? clamped(sizes.total, p.rows) : ends.total); }

  __device__ Group next(int group) {
    const bool exists = group < p.plan.groups;
    const int64_t value = exists ? p.values[group] : 0;
    const int64_t size = clamped(value, p.form == Form::kPadded ? p.capacity : p.rows);
    int64_t start, end, taken;  // the range asked for, and the end of earlier groups
    if (p.form == Form::kSizes) {
      start = sizes.next(size);
      taken = clamped(start, p.rows);
      end = clamped(start + size, p.rows);
    } else if (p.form == Form::kOffsets) {
      end = size;
      start = taken = ends.next(end);
    } else {
      start = !exists ? 0 : p.form == Form::kPadded ? int64_t(group) * p.capacity : p.starts[group];
      // The start of an empty group means nothing.
      end = size ? clamped(clamped(start, p.rows) + size, p.rows) : 0;
      taken = ends.next(end);
    }
    const int64_t first = size ? Max()(clamped(start, p.rows), taken) : taken;
    const Span span = {int(first), int(Max()(end - first, 0))};
    const bool bad =
        p.form == Form::kOffsets ? value != first + span.rows : value != span.rows || (value != 0 && start != first);
    return {span, int(taken), exists && bad, start, value};
  }
};

// The whole block calls this once some thread has found a bad group.
__device__ __noinline__ void report(const SetupParams& p, int group, bool bad, int64_t start, int64_t value) {
  __shared__ int first_bad;
  if (threadIdx.x == 0) first_bad = p.plan.groups;
  bool ascending = p.form == Form::kSizes;
  for (int g = threadIdx.x; g < p.plan.groups; g += kPlanThreads)
    ascending = ascending && p.values[g] >= (g ? p.values[g - 1] : 0) && p.values[g] <= p.rows;
  const bool like_offsets = __syncthreads_and(ascending);
  if (bad) atomicMin(&first_bad, group);
  __syncthreads();
  if (group != first_bad || p.errors->pending) return;
  const int64_t limit = p.form == Form::kPadded ? p.capacity : p.rows;
  const int64_t details[] = {int(p.form), group, start, value, limit, like_offsets};
  for (int i = 0; i < 6; ++i) p.errors->details[i] = details[i];
  __threadfence_system();
  p.errors->pending = 1;
}

extern "C" __global__ void __launch_bounds__(kPlanThreads, 1) setup_groups(const __grid_constant__ SetupParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  if (p.prefetch.is_my_job()) {
    for (int g = threadIdx.x; g < p.plan.groups; g += kPlanThreads)
      if (p.values[g] > (p.form == Form::kOffsets && g ? p.values[g - 1] : 0)) p.prefetch.fetch(g);
    return;
  }
  if (blockIdx.x > 0) return p.transpose.run(blockIdx.x - 1);
  GroupReader reader(p);
  PlanWriter writer(p.plan);
  RunningScan<Sum> covered;
  const bool has_gaps = p.form == Form::kSpans || p.form == Form::kPadded;
  bool reported = false;
  for (int first = 0; first < p.plan.groups; first += kPlanThreads) {
    const int group = first + threadIdx.x;
    const GroupReader::Group g = reader.next(group);
    writer.add(group, g.span);
    if (has_gaps) covered.next(g.span.rows);
    if (p.portable && group < p.plan.groups) p.portable.write_group(group, g.span, g.gap_start);
    if (__syncthreads_or(g.bad) && !reported) {
      report(p, group, g.bad, g.given_start, g.given_value);
      reported = true;
    }
  }
  writer.finish(has_gaps ? int(covered.total) : reader.end());
  if (p.portable && threadIdx.x == 0) p.portable.write_gap(p.plan.groups, reader.end(), p.rows);
}

}  // namespace moe_gemm
