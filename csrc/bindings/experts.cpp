#include "ops/experts.h"

#include "bind.h"

namespace lamina {

// clang-format off
static const Bindings experts([](nb::module_& m) {
  m.attr("MAX_EXPERTS") = kMaxExperts;
  nb::enum_<Score>(m, "Score")
      .value("softmax", Score::softmax).value("sigmoid", Score::sigmoid).value("sqrtsoftplus", Score::sqrtsoftplus);

  BIND_OP(Route, F(logits) F(tokens) F(experts) F(top_k) F(score) F(bias) F(groups) F(top_groups) F(normalise) F(scale)
              F(forced) F(choices) F(weights))
  BIND_OP(Experts, F(x) F(tokens) F(top_k) F(choices) F(weights) F(first) F(weigh_input) F(up) F(down) F(sorted)
                F(offsets) F(places) F(residual) F(out))
});
// clang-format on

}  // namespace lamina
