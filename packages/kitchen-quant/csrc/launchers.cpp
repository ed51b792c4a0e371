#include "grids.h"
#include "low_bit/launch.h"

namespace kitchen {
namespace {

// `kernel` is one of fp8.hip's.
void convert_fp8(const Queue& queue, const std::string& kernel, i64 elements, Address x, Address operand,
                 bool operand_is_flat, Address out, Dtype dtype) {
  const bool aligned = x.aligned(16) && out.aligned(16) && (!operand_is_flat || operand.aligned(16));
  launch_flat(queue, "fp8", kernel, elements, aligned, Fp8Args{{}, x, operand, out, dtype});
}

bool moves_as_vectors(Address x, Address out, const FlatScales& scales) {
  return x.aligned(16) && out.aligned(16) && (scales.count == 1 || scales.repeats % kFlatRun == 0);
}

// Either `scales` is given and `returned` starts as their copy, or `largest` is given and starts as zero.
void quantize_tensor(const Queue& queue, i64 elements, Address x, Dtype dtype, Address out, Address scales,
                     i64 repeats, i64 count, Address returned, Address largest, u64 seed) {
  const Int8Args args = {{}, x, out, dtype, {scales, repeats, count}, returned, largest, seed};
  const bool as_vectors = moves_as_vectors(x, out, args.scales);
  if (largest) launch_flat(queue, "int8", "largest_magnitude", elements, as_vectors, args);
  launch_flat(queue, "int8", seed ? "quantize_tensor_stochastic" : "quantize_tensor", elements, as_vectors,
              args);
}

// With a rotation, q is aligned and its rows are whole runs.
void dequantize_int8(const Queue& queue, i64 elements, Address q, Address out, Dtype dtype, u32 group_size,
                     Address scales, i64 repeats, i64 count) {
  const Int8Args args = {
      .x = q, .out = out, .dtype = dtype, .scales = {scales, repeats, count}, .group_size = group_size};
  launch_flat(queue, "int8", group_size > 1 ? "dequantize_convrot" : "dequantize_int8", elements,
              moves_as_vectors(q, out, args.scales), args);
}

const char* quantizer_for(const QuantizeRowsArgs& args) {
  constexpr const char* kAny = "quantize_any";
  const bool rms = args.activation == Activation::rms_norm;
  if (args.activation == Activation::layer_norm || (rms && (args.shift.data || !args.weight))) {
    return "quantize_normed";
  }
  if (args.grid.steps > 1 || args.seed) return kAny;
  const Dtype dtype = args.x.dtype;
  const RowOperand& modulation = args.modulation;
  const bool modulated = modulation.data;
  const bool narrow =
      dtype != Dtype::f32 && (!args.weight || args.weight_dtype == dtype) &&
      (!modulated || (modulation.dtype == dtype && !modulation.inner_bytes && !modulation.outer_bytes));
  if (rms)
    return !narrow ? "quantize_mixed_rms_norm" : modulated ? "quantize_rms_modulated" : "quantize_rms_norm";
  const bool led = args.lead_width;
  if (args.activation == Activation::none && !led) {
    return !modulated ? "quantize_plain" : narrow ? "quantize_modulated" : "quantize_mixed_modulated";
  }
  if (args.activation == Activation::gelu_tanh && !modulated && !led) return "quantize_gelu_tanh";
  if (modulated || !narrow) return kAny;
  if (args.activation == Activation::swiglu) return led ? "quantize_swiglu_led" : "quantize_swiglu";
  if (args.activation == Activation::gelu_tanh) return "quantize_gelu_tanh_led";
  return led ? kAny : args.activation == Activation::situ ? "quantize_situ" : "quantize_geglu";
}

// A tensor, or null, and its Layout.
using Rows = std::pair<Address, Layout>;

// With no `partner`, a gated activation takes the second half of x's rows.
void quantize_rows(const Queue& queue, const Plan& plan, int activation, u32 group_size, u64 seed, Rows x,
                   Rows partner, Rows lead, u32 lead_width, Address weight, Dtype weight_dtype, float eps,
                   Rows modulation, Rows shift, Address codes, bool tiled, Address scales) {
  const RowGrid grid = grid_of(plan);
  const auto operand = [](const Rows& rows) { return operand_of(rows.first, rows.second); };
  if (!partner.first)
    partner = {x.first + i64(grid.width - lead_width) * size_of(Dtype(x.second[0])), x.second};
  const QuantizeRowsArgs args = {grid,
                                 Activation(activation),
                                 group_size,
                                 operand(x),
                                 operand(partner),
                                 operand(lead),
                                 lead_width,
                                 weight,
                                 weight_dtype,
                                 operand(modulation),
                                 operand(shift),
                                 codes,
                                 tiled,
                                 scales,
                                 seed,
                                 eps};
  launch_rows(queue, "convrot", quantizer_for(args), plan, args);
}

// `op` names a kernel of adaln.hip.
void normalize_rows(const Queue& queue, const Plan& plan, const std::string& op, float eps, Address out,
                    Address x, const Layout& x_layout, Address factor, const Layout& factor_layout,
                    Address gate, const Layout& gate_layout, Address addend, const Layout& addend_layout) {
  const NormArgs args = {grid_of(plan),
                         eps,
                         operand_of(x, x_layout),
                         operand_of(factor, factor_layout),
                         operand_of(gate, gate_layout),
                         operand_of(addend, addend_layout),
                         out};
  const bool ordinary = args.grid.steps == 1 && args.grid.width == args.grid.true_width;
  launch_rows(queue, "adaln", ordinary ? op : op + "_any", plan, args);
}

}  // namespace
}  // namespace kitchen

PYBIND11_MODULE(_launchers, module) {
  using namespace kitchen;
  bind_context(module);
  bind_low_bit(module);
  bind_launcher(module, "convert_fp8", convert_fp8);
  bind_launcher(module, "quantize_tensor", quantize_tensor);
  bind_launcher(module, "dequantize_int8", dequantize_int8);
  bind_launcher(module, "quantize_rows", quantize_rows);
  bind_launcher(module, "normalize_rows", normalize_rows);
}
