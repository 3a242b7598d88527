// Shows Python the plain structs and enums that it shares with the kernels.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "host/python.h"

namespace allreduce::host {

// A field as Python sees it: a number for a pointer or an enum, a tuple for an array, and for a
// struct a view that keeps `owner` alive.
template <class Field>
nb::object get_field(Field& field, nb::handle owner) {
  if constexpr (std::is_array_v<Field>) {
    nb::list items;
    for (auto& item : field)
      items.append(get_field(item, owner));
    return nb::tuple(items);
  } else if constexpr (std::is_pointer_v<Field> || std::is_enum_v<Field>) {
    return nb::int_(u64(field));
  } else {
    return nb::cast(field, nb::rv_policy::reference_internal, owner);
  }
}

// A sequence may be shorter than the array whose start it fills.
template <class Field>
void set_field(Field& field, nb::handle value) {
  if constexpr (std::is_array_v<Field>) {
    if (nb::len(value) > std::extent_v<Field>) throw nb::value_error("the field is too short");
    size_t index = 0;
    for (nb::handle item : value)
      set_field(field[index++], item);
  } else if constexpr (std::is_pointer_v<Field>) {
    field = reinterpret_cast<Field>(nb::cast<u64>(value));
  } else if constexpr (std::is_enum_v<Field>) {
    field = Field(nb::cast<std::underlying_type_t<Field>>(value));
  } else {
    field = nb::cast<Field>(value);
  }
}

// Copies a struct from the start of some bytes.
template <class Struct>
Struct from_bytes(const nb::bytes& raw, size_t offset = 0) {
  if (raw.size() < offset + sizeof(Struct)) throw nb::value_error("the bytes are too few");
  return read<Struct>(raw.c_str() + offset);
}

template <class Struct>
nb::bytes to_bytes(const Struct& value) {
  return nb::bytes(&value, sizeof(Struct));
}

// The Python class of a struct. Its constructor takes fields by name, and the others are zero.
template <class Struct>
class StructClass {
 public:
  StructClass(nb::handle scope, const char* name) : class_(scope, name) {
    class_.def("__init__", [](nb::pointer_and_handle<Struct> self, const nb::kwargs& fields) {
      memset(self.p, 0, sizeof(Struct));
      nb::inst_mark_ready(self.h);
      for (const auto [field, value] : fields)
        nb::setattr(self.h, field, value);
    });
    class_.def("__bytes__", to_bytes<Struct>);
    class_.def_static("from_bytes", [](const nb::bytes& raw) { return from_bytes<Struct>(raw); });
    class_.def_static(
        "at", [](u64 address) { return reinterpret_cast<Struct*>(address); },
        nb::rv_policy::reference);
    class_.attr("SIZE") = sizeof(Struct);
  }

  template <class Field>
  StructClass& field(const char* name, Field Struct::* member) {
    class_.def_prop_rw(
        name,
        [=](nb::pointer_and_handle<Struct> self) { return get_field(self.p->*member, self.h); },
        [=](Struct& self, nb::handle value) { set_field(self.*member, value); });
    return *this;
  }

 private:
  nb::class_<Struct> class_;
};

// The compiler's name for a member of an enum. GCC and Clang spell any other value as a cast.
template <auto kValue>
std::string member_name() {
  const std::string_view function = __PRETTY_FUNCTION__;
  const size_t start = function.find("kValue = "), end = function.find_first_of(";]", start);
  const std::string_view value = function.substr(start, end - start);
  return value.find('(') == value.npos ? std::string(value.substr(value.rfind(':') + 1)) : "";
}

template <class Enum, int kIndex = 0>
void list_members(nb::list& names) {
  static_assert(std::is_enum_v<Enum>);
  if constexpr (kIndex < 32) {
    std::string name = member_name<Enum(kIndex)>();
    if (name.empty()) return;
    if (name.back() == '_') name.pop_back();  // It would be a keyword of C++.
    names.append(name.c_str());
    list_members<Enum, kIndex + 1>(names);
  } else {
    throw std::length_error("an enum has more members than list_members looks for");
  }
}

// Adds an `IntEnum`, with no second list of its members to keep up to date.
template <class Enum>
void bind_enum(nb::module_& module, const char* name) {
  nb::list names;
  list_members<Enum>(names);
  module.attr(name) = nb::module_::import_("enum").attr("IntEnum")(
      name, names, "start"_a = 0, "module"_a = module.attr("__name__"));
}

}  // namespace allreduce::host
