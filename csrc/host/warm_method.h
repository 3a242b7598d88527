// A method that makes a warm call with no Python frame. Any other call goes, as it was given, to
// the Python function that it wraps.
#pragma once

#include <functional>

#include "host/python.h"

namespace allreduce::host {

// Takes a call's arguments, of which `count` are positional, and the names of the others or null.
// Returns the method's result, or no object if it declines the call.
using WarmAttempt =
    std::function<nb::object(PyObject* const* arguments, size_t count, PyObject* keywords)>;

nb::object warm_method_of(nb::callable function, WarmAttempt attempt);

}  // namespace allreduce::host
