#include "host/source_lines.h"

#include <optional>
#include <string_view>
#include <unordered_map>

#include "host/module.h"

namespace allreduce::host {
namespace {

// What is known of a function. It keeps the code alive, whose address is its key.
struct KnownCode {
  nb::object code;
  bool is_library;
  // By instruction, since Python takes a time to find one's line that grows with the function.
  std::unordered_map<int, SourceLine> lines;
};

nb::handle is_library_module;  // A function of its name, which is never freed.

constexpr size_t kMaxKnownCodes = 4096;
auto& known_codes = *new std::unordered_map<PyObject*, KnownCode>();

// Once there is no more room for names, a new file has none.
SourceLine line_in(nb::handle file, u32 number) {
  static size_t used = 0;
  const nb::object name = checked(PyUnicode_AsEncodedString(file.ptr(), "utf-8", "surrogatepass"));
  const std::string_view text(PyBytes_AS_STRING(name.ptr()), PyBytes_GET_SIZE(name.ptr()));
  size_t start = std::string_view(file_names, used).find(text);
  if (start == text.npos) {
    if (used + text.size() > kFileNameBytes) return {number, 0, 0};
    start = used;
    used += text.copy(file_names + used, text.size());
  }
  return {number, u16(start), u16(text.size())};
}

KnownCode& learn(PyFrameObject* frame, nb::handle code) {
  const nb::object name = checked(PyFrame_GetGlobals(frame)).attr("get")("__name__");
  const bool is_library = unless_python_has_ended([&] {
    return is_library_module && PyUnicode_Check(name.ptr()) &&
           nb::cast<bool>(is_library_module(name));
  });
  if (known_codes.size() >= kMaxKnownCodes) std::exchange(known_codes, {});
  return known_codes[code.ptr()] = {nb::borrow(code), is_library, {}};
}

std::optional<SourceLine> line_of(PyFrameObject* frame) {
  const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const auto found = known_codes.find(code.ptr());
  KnownCode& known = found == known_codes.end() ? learn(frame, code) : found->second;
  if (known.is_library) return std::nullopt;
  SourceLine& line = known.lines[PyFrame_GetLasti(frame)];
  if (!line.number) {
    PyObject* const file = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
    line = line_in(file, std::max(PyFrame_GetLineNumber(frame), 0));
  }
  return line;
}

// The innermost frame's line, if that is known and no library's. This spares Python making an
// object of the frame, which is the dearest part of recording a call. The interface is unstable, so
// it is used only in the versions that it has been tried with.
std::optional<SourceLine> known_innermost_line() {
#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030F0000
#if PY_VERSION_HEX >= 0x030D0000
  _PyInterpreterFrame* const frame = PyThreadState_Get()->current_frame;
#else
  _PyInterpreterFrame* const frame = PyThreadState_Get()->cframe->current_frame;
#endif
  if (!frame) return std::nullopt;
  const nb::object code = nb::steal(PyUnstable_InterpreterFrame_GetCode(frame));
  if (const auto known = known_codes.find(code.ptr()); known != known_codes.end()) {
    const auto& lines = known->second.lines;
    const auto line = lines.find(PyUnstable_InterpreterFrame_GetLasti(frame));
    if (line != lines.end()) return line->second;
  }
#endif
  return std::nullopt;
}

nb::object call_on_behalf_of(u64 line, nb::handle function, const nb::args& arguments) {
  const OnBehalfOf scope(bit_cast<SourceLine>(line));
  return unless_python_has_ended([&] { return function(*arguments); });
}

}  // namespace

SourceLine caller_line() {
  if (OnBehalfOf::current.number) return OnBehalfOf::current;
  if (const std::optional<SourceLine> line = known_innermost_line()) return *line;
  nb::object held;
  for (PyFrameObject* frame = PyEval_GetFrame(); frame;) {
    if (const std::optional<SourceLine> line = line_of(frame)) return *line;
    frame = PyFrame_GetBack(frame);
    held = nb::steal(reinterpret_cast<PyObject*>(frame));
  }
  if (PyErr_Occurred()) throw nb::python_error();
  return {};
}

SourceLine read_line(nb::handle line) {
  return line_in(nb::getattr(line, "file"), nb::cast<u32>(line.attr("number")));
}

void bind_source_lines(nb::module_& module) {
  module.def("register_library_test",
             [](nb::callable test) { is_library_module = test.release(); });
  module.def("caller_line", [] { return bit_cast<u64>(caller_line()); });
  module.def("call_on_behalf_of", call_on_behalf_of);
}

}  // namespace allreduce::host
