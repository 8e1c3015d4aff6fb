// The kernels for the instruction set that the ISA macro names.
#include "all_ops.h"  // the build writes it: it includes every file in ops/, and lists them in FOR_EACH_OP
#include "matrix.h"
#include "sampler.h"

namespace kvbaton::ISA {

// These tables are constants. Code that filled them at load time might use instructions that this
// processor lacks.
#define LOWERING(name) {#name, lower_##name},
constexpr Lowering kLowerings[] = {FOR_EACH_OP(LOWERING)};

constinit const Isa kIsa = {matrix_bytes, fill, fill_quantized, sample, kLowerings};

}  // namespace kvbaton::ISA
