#include "ops/moe.h"

#include "bind.h"

namespace lamina {

// clang-format off
static const Bindings moe([](nb::module_& m) {
  m.attr("MAX_EXPERTS") = kMaxExperts;
  nb::enum_<Score>(m, "Score")
      .value("softmax", Score::softmax)
      .value("sigmoid", Score::sigmoid)
      .value("sqrtsoftplus", Score::sqrtsoftplus);

  BIND_OP(Route, F(logits) F(tokens) F(experts) F(top_k) F(score) F(bias) F(groups) F(top_groups)
                 F(renormalize) F(scale) F(expert_scales) F(fixed_ids) F(topk_ids) F(topk_weights))
  BIND_OP(Experts, F(x) F(tokens) F(top_k) F(topk_ids) F(topk_weights) F(first_expert) F(weights_on_input)
                   F(gate_up) F(down) F(sorted) F(offsets) F(sorted_rows) F(residual) F(out))
});
// clang-format on

}  // namespace lamina
