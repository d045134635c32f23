#include "ops/all_reduce.h"

#include "bind.h"

namespace lamina {

// clang-format off
static const Bindings all_reduce([](nb::module_& m) {
  m.attr("SHM_BUFFER_BYTES") = sizeof(ShmBuffer);
  BIND_OP(AllReduce, F(x) F(tokens) F(width) F(buffers) F(rank) F(ranks) F(lock_file) F(timeout) F(lost_rank)
                     F(out))
});
// clang-format on

}  // namespace lamina
