#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bind.h"

using namespace lamina;

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // A daemon thread may still hold an engine when Python ends.

  m.def("isas", [] {
    std::vector<std::string> names;
    for (Isa isa : supported_isas()) names.push_back(isa_name(isa));
    return names;
  });

  // Those that are worth using on this CPU, fastest first.
  m.def("compute_types", [](const std::string& name) {
    const Isa isa = parse_isa(name);
    std::vector<std::string> types;
    if (isa == Isa::avx512 && has_amx()) types.push_back("amx");
    if (isa != Isa::portable || has_arm_dot_product()) types.push_back("int8");
    if (has_fast_int16(isa)) types.push_back("int16");
    types.push_back("float32");
    return types;
  });

  nb::class_<Tape>(m, "Tape")
      .def(nb::init<const std::string&, int>())
      .def("__len__", &Tape::size)
      .def("clear", &Tape::clear)
      .def("run", &Tape::run, nb::call_guard<nb::gil_scoped_release>());

  for (auto bind : Bindings::all()) bind(m);
}
