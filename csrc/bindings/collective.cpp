#include "ops/collective.h"

#include "bind.h"

namespace lamina {

// clang-format off
static const Bindings collective([](nb::module_& m) {
  m.attr("MAILBOX_BYTES") = sizeof(Mailbox);
  BIND_OP(AllReduce, F(x) F(tokens) F(width) F(mailboxes) F(rank) F(ranks) F(file) F(timeout) F(lost) F(out))
});
// clang-format on

}  // namespace lamina
