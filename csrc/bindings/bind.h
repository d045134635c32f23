// Python builds each argument struct from keywords, with addresses as integers; a field left out is zero.
#pragma once

#include <nanobind/nanobind.h>

#include <type_traits>
#include <vector>

#include "tape.h"

namespace lamina {

namespace nb = nanobind;

// Binds an argument struct. Each call of operator() binds one field.
template <class Args>
class Struct {
 public:
  Struct(nb::module_& module, const char* name) : class_(module, name) {
    class_.def("__init__", [](nb::pointer_and_handle<Args> self, const nb::kwargs& fields) {
      new (self.p) Args{};
      nb::inst_mark_ready(self.h);
      for (auto [field, value] : fields) nb::setattr(self.h, field, value);
    });
  }

  // Makes the struct an op: one that a kernel runs, and that a tape can hold.
  Struct& op() {
    class_.def("add_to", [](const Args& args, Tape& tape) { tape.add(args); });
    return *this;
  }

  template <class Field>
  Struct& operator()(const char* name, Field Args::* field) {
    if constexpr (std::is_pointer_v<Field>) {
      class_.def_prop_rw(
          name, [field](const Args& args) { return reinterpret_cast<std::uintptr_t>(args.*field); },
          [field](Args& args, std::uintptr_t address) { args.*field = reinterpret_cast<Field>(address); });
    } else {
      class_.def_rw(name, field);
    }
    return *this;
  }

 private:
  nb::class_<Args> class_;
};

// Each file of bindings defines one of these, and the module calls them all.
struct Bindings {
  using Bind = void (*)(nb::module_&);
  explicit Bindings(Bind bind) { all().push_back(bind); }

  static std::vector<Bind>& all() {
    static std::vector<Bind> binds;
    return binds;
  }
};

}  // namespace lamina

// BIND(Name, F(a) F(b)) binds a struct and its fields into the module `m`. BIND_OP does so for an op.
// clang-format off
#define F(field) (#field, &Args::field)
#define BIND(Name, fields) { using Args = Name; Struct<Args>{m, #Name} fields; }
#define BIND_OP(Name, fields) BIND(Name, .op() fields)
