#include "ops/recurrent.h"

#include "bind.h"

namespace lamina {

// clang-format off
static const Bindings recurrent([](nb::module_& m) {
  m.attr("MAX_STATE_DIM") = kMaxStateDim;
  BIND_OP(CausalConv, F(x) F(x_stride) F(channels) F(batch) F(weight) F(taps) F(bias) F(activation) F(history)
                      F(capacity) F(out))
  BIND_OP(LinearAttention, F(queries) F(keys) F(values) F(time_steps) F(betas) F(batch) F(decay_rates)
                           F(time_step_bias) F(skip) F(min_time_step) F(max_time_step) F(states) F(capacity)
                           F(out))
});
// clang-format on

}  // namespace lamina
