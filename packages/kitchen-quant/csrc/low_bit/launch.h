// The launchers of the low-bit formats. args.h describes their arguments.
#pragma once

#include "grids.h"
#include "kitchen/packed/argument.h"
#include "low_bit/args.h"

namespace kitchen {

inline void expand(const Queue& queue, const PackedArgument& weight, Address out, Dtype dtype,
                   Address row_scales, u32 group_size) {
  const PackedMatrix matrix = to_matrix(weight);
  const u32 runs = matrix.rows * matrix.runs;
  const int each = is_integer(matrix.packing) ? kIntegerRuns : kFloatRuns;
  const char* kernel = is_integer(matrix.packing) ? "expand_integers" : "expand_floats";
  queue.launch({"expand", kernel, {ceil_div<i64>(runs, each * kFlatThreads)}, kFlatThreads},
               ExpandArgs{runs, matrix, Divisor::of(matrix.runs), out, dtype, row_scales, group_size});
}

inline void recode(const Queue& queue, const Plan& plan, const PackedArgument& weight, u32 group_size,
                   Address codes, Address scales) {
  const RecodeArgs args = {
      {.grid = grid_of(plan), .group_size = group_size, .codes = codes, .scales = scales}, to_matrix(weight)};
  launch_rows(queue, "rowwise", "recode", plan, args);
}

inline void quantize_int4(const Queue& queue, const Plan& plan, Address x, const Layout& layout,
                          u32 group_size, u64 seed, Address codes, Address scales) {
  const QuantizeRowsArgs args = {.grid = grid_of(plan),
                                 .group_size = group_size,
                                 .x = operand_of(x, layout),
                                 .codes = codes,
                                 .scales = scales,
                                 .seed = seed};
  launch_rows(queue, "rowwise", seed || args.grid.steps > 1 ? "quantize_int4_any" : "quantize_int4", plan,
              args);
}

// `kernel` is one of blocks.hip's.
inline void quantize_blocks(const Queue& queue, const std::string& kernel, Address x, Dtype dtype, u32 rows,
                            u32 width, u32 padded_rows, u32 padded_width, Address operand,
                            Dtype operand_dtype, bool variant, Address codes, Address scales) {
  launch_flat(queue, "blocks", kernel, i64(padded_rows) * padded_width, true,
              BlockArgs{{},
                        x,
                        dtype,
                        rows,
                        width / kFlatRun,
                        Divisor::of(padded_width / kFlatRun),
                        padded_rows,
                        operand,
                        operand_dtype,
                        codes,
                        scales,
                        variant});
}

inline void quantize_levels(const Queue& queue, Address x, Dtype dtype, u32 rows, u32 width, u32 group_size,
                            u32 scale_group, int bits, Address codebook, bool narrow_steps, bool searches,
                            u64 seed, Address spans, Address codes, Address steps, Address row_scales) {
  queue.launch({"levels", "quantize_levels", {ceil_div<i64>(rows, kLevelRows)}, kLevelRows * kWaveSize},
               LevelArgs{x, dtype, rows, width / kPackedRun, group_size, scale_group / kPackedRun, bits,
                         codebook, narrow_steps, searches, seed, spans, codes, steps, row_scales});
}

inline void bind_low_bit(pybind11::module_& module) {
  bind_launcher(module, "expand", expand);
  bind_launcher(module, "recode", recode);
  bind_launcher(module, "quantize_int4", quantize_int4);
  bind_launcher(module, "quantize_blocks", quantize_blocks);
  bind_launcher(module, "quantize_levels", quantize_levels);
}

}  // namespace kitchen
