#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bind.h"

using namespace lamina;

NB_MODULE(_native, m) {
  m.def("levels", [] {
    std::vector<std::string> names;
    for (Level level : supported_levels()) names.push_back(name_of(level));
    return names;
  });

  m.def("levels_with_fast_int16", [] {
    std::vector<std::string> names;
    for (Level level : supported_levels()) {
      if (has_fast_int16(level)) names.push_back(name_of(level));
    }
    return names;
  });

  nb::class_<Tape>(m, "Tape")
      .def(nb::init<const std::string&, int>())
      .def("__len__", &Tape::size)
      .def("clear", &Tape::clear)
      .def("run", &Tape::run, nb::call_guard<nb::gil_scoped_release>());

  for (auto bind : Bindings::all()) bind(m);
}
