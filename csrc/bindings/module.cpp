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

  m.def("dots", [](const std::string& name) {  // those that pay on this CPU, fastest first
    std::vector<std::string> dots;
    if (level_named(name) == Level::avx512 && has_amx()) dots.push_back("amx");
    if (has_fast_int16(level_named(name))) dots.push_back("int16");
    dots.push_back("float32");
    return dots;
  });

  nb::class_<Tape>(m, "Tape")
      .def(nb::init<const std::string&, int>())
      .def("__len__", &Tape::size)
      .def("clear", &Tape::clear)
      .def("run", &Tape::run, nb::call_guard<nb::gil_scoped_release>());

  for (auto bind : Bindings::all()) bind(m);
}
