// Python's arrays, attributes and names, as C++ values.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

namespace nb = nanobind;

namespace rowmill {

template <class T>
using Array = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

template <class T>
Array<T> array(nb::handle object) {  // never a converted copy, whose data would not outlive it
  return nb::cast<Array<T>>(object, false);
}

template <class T>
std::vector<T> copied(nb::handle object) {
  const Array<T> values = array<T>(object);
  return {values.data(), values.data() + values.size()};
}

template <class T>
T field(nb::handle object, const char* name) {  // 0 for None
  return nb::cast<std::optional<T>>(object.attr(name)).value_or(T{});
}

inline const float* floats_or_null(nb::handle object) {
  return object.is_none() ? nullptr : array<float>(object).data();
}

// `names` are in the order of the enum.
template <class Enum>
Enum to_enum(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("the kernels have no " + name);
  return static_cast<Enum>(found - names.begin());
}

}  // namespace rowmill
