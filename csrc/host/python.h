// How the native executor lives beside Python: the GIL, forks, and calls back into Python.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <utility>

#include "platform/platform.h"

namespace allreduce::host {

namespace nb = nanobind;
using namespace nb::literals;

// This thread's state, while it has let go of the GIL. Every thread here was started by Python.
inline thread_local PyThreadState* released_thread = nullptr;

// At exit, Python ends a daemon thread that asks for the GIL by unwinding its stack. Our
// destructors would then run without the GIL, so the thread stops here, as it does from 3.14 on.
template <class Work>
auto unless_python_has_ended(Work work) {
  try {
    return work();
  } catch (abi::__forced_unwind&) {
    for (;;)
      ::pause();
  }
}

// Holds the GIL for a scope, or lets go of it, whichever was so before.
template <bool kHolds>
class GilScope {
 public:
  GilScope() : has_toggled_(kHolds == (released_thread != nullptr)) {
    if (has_toggled_) toggle();
  }
  GilScope(const GilScope&) = delete;
  ~GilScope() {
    if (has_toggled_) toggle();
  }

 private:
  static void toggle() {
    if (PyThreadState* const thread = std::exchange(released_thread, nullptr)) {
      unless_python_has_ended([=] { PyEval_RestoreThread(thread); });
    } else {
      released_thread = PyEval_SaveThread();
    }
  }

  const bool has_toggled_;
};

// For all that may wait. A launch does while its stream is full, and the watchdog must run then.
using WithoutGil = GilScope<false>;

// Runs work that needs the GIL. It must return no Python object.
template <class Work>
auto in_python(Work work) {
  const GilScope<true> gil;
  return unless_python_has_ended(work);
}

// Raises the error of a library's status code. A Python function has the words for it.
[[noreturn]] inline void raise_status(const char* module, const char* function, int status) {
  in_python([=] { nb::module_::import_(module).attr(function)(status); });
  throw std::logic_error("a failed call raised no error");
}

// Runs the handlers of pending signals, and throws what one raises.
inline void check_signals() {
  in_python([] {
    if (PyErr_CheckSignals()) throw nb::python_error();
  });
}

// Tells the process that made an object from a forked child, without a system call.
class OwnProcess {
 public:
  static void note_fork() { ++forks; }
  bool has_forked() const { return forks_then_ != forks; }

 private:
  static inline u64 forks = 0;
  u64 forks_then_ = forks;
};

// What this thread is tracing a compiled function with, if it is: see allreduce/tracing_state.py.
inline thread_local PyObject* tracer = nullptr;

// Does work that returns an object for a function of Python's C API: an error is set, not thrown.
template <class Work>
PyObject* for_python(Work work) {
  try {
    return work().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Takes over what a function of that API has returned, or throws its error.
inline nb::object checked(PyObject* returned) {
  if (!returned) throw nb::python_error();
  return nb::steal(returned);
}

// An interned string that is never freed, for a static that names an attribute.
inline nb::handle interned(const char* text) {
  return PyUnicode_InternFromString(text);
}

// An attribute that every call reads, for a static. If the last class had a getter in C for it,
// that is called with no search.
class Attribute {
 public:
  explicit Attribute(const char* name) : name_(interned(name)) {}

  nb::object of(nb::handle object) {
    if (!object.type().is(type_)) learn(object.type());
    if (!getter_) return nb::getattr(object, name_);
    return checked(getter_->get(object.ptr(), getter_->closure));
  }

 private:
  void learn(nb::handle type) {
    const nb::object found = nb::getattr(type, name_, nb::none());
    auto* const kind = reinterpret_cast<PyTypeObject*>(type.ptr());
    const bool has_getter = Py_IS_TYPE(found.ptr(), &PyGetSetDescr_Type) &&
                            PyType_IsSubtype(kind, PyDescr_TYPE(found.ptr())) &&
                            kind->tp_getattro == PyObject_GenericGetAttr;
    getter_ = has_getter ? reinterpret_cast<PyGetSetDescrObject*>(found.ptr())->d_getset : nullptr;
    std::exchange(type_, type.inc_ref()).dec_ref();
  }

  const nb::handle name_;
  nb::handle type_;
  const PyGetSetDef* getter_ = nullptr;
};

}  // namespace allreduce::host
