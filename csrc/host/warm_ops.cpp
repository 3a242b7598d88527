// The way to an op's launches for a call like one that has been made before. It runs no Python.
//
// As `WarmCalls` does, it only ever declines, before anything has happened. Python then makes the
// call, and has it remembered. A call's state is all on the stack, since other threads and
// finalizers may come in wherever Python's objects are touched.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <string_view>

#include "host/module.h"
#include "host/op_steps.h"
#include "host/operands.h"
#include "host/streams.h"

namespace allreduce::host {
namespace {

// Whether it is a dtype that is not spelt as a string. No such object ever changes.
bool is_dtype(nb::handle value) {
  for (const PyTypeObject* type = Py_TYPE(value.ptr()); type; type = type->tp_base) {
    const std::string_view name = type->tp_name;
    if (name == "numpy.dtype" || name == "torch.dtype") return true;
  }
  return value.is_type();
}

// The key and the table of one call.
class OpCall {
 public:
  Key key;
  Table table;
  const ArrayType* array_type = nullptr;  // Of one of its arrays.

  // Returns whether all arguments could be read.
  bool read(nb::handle op, const nb::tuple& operands, nb::handle out, const nb::tuple& settings) {
    key.add(reinterpret_cast<u64>(op.ptr()));
    key.add(operands.size());
    table.reserve(1 + operands.size() + 2);
    if (!read_slot(out)) return false;
    for (const nb::handle operand : operands) {
      if (!read_slot(operand)) return false;
    }
    table.insert(table.end(), {0, 0});  // For scratch memory, and for nothing.
    for (const nb::handle setting : settings) {
      if (!read_setting(setting)) return false;
    }
    return true;
  }

 private:
  enum Content : u64 { kNothing, kNumber, kDense, kQuantized };

  bool read_slot(nb::handle operand) {
    if (operand.is_none()) return add_slot(kNothing, 0);
    if (PyFloat_CheckExact(operand.ptr())) return add_number(PyFloat_AS_DOUBLE(operand.ptr()));
    if (PyLong_CheckExact(operand.ptr())) {
      i64 number = 0;
      return nb::try_cast(operand, number) && add_number(double(number));
    }
    if (!Quantized::is(operand)) return read_array_slot(kDense, operand);
    return read_array_slot(kQuantized, Quantized::data(operand)) &&
           key.add_value(Quantized::format(operand));
  }

  bool add_slot(Content content, u64 address) {
    key.add(content);
    table.push_back(address);
    return true;
  }

  bool add_number(double number) { return add_slot(kNumber, bit_cast<u32>(float(number))); }

  bool read_array_slot(Content content, nb::handle array) {
    add_slot(content, 0);
    const std::optional<ArrayView> view = read_op_array(array, key);
    if (!view) return false;
    table.back() = view->address;
    array_type = view->type;
    if (table.size() == 1) {
      out_ = view;
    } else if (out_) {
      // Whether two arrays may overlap as they do depends only on how far apart they begin.
      const bool is_near = view->start < out_->end && out_->start < view->end;
      key.add(is_near);
      key.add(is_near ? view->address - out_->address : 0);
    }
    return true;
  }

  bool read_setting(nb::handle setting) {
    if (is_dtype(setting)) {
      key.add(0);  // A value begins with its class.
      key.add(reinterpret_cast<u64>(setting.ptr()));
      return true;
    }
    const bool is_size = Py_TYPE(setting.ptr())->tp_name == std::string_view("torch.Size");
    if (!is_size && !PyList_CheckExact(setting.ptr())) return key.add_value(setting);
    key.add(reinterpret_cast<u64>(setting.type().ptr()));
    return key.add_value(nb::tuple(setting));
  }

  std::optional<ArrayView> out_;
};

// The fields of `WarmOp` in allreduce/ops/dispatch.py, where they are explained.
struct WarmOp {
  WarmOp(nb::handle warm, nb::handle op, nb::handle settings)
      : kept(nb::make_tuple(warm, op, settings)),
        allocate_result(warm.attr("allocate_result")),
        result_format(warm.attr("result_format")),
        compute(warm.attr("compute")),
        gpu(nb::cast<std::optional<int>>(warm.attr("gpu")).value_or(kOnCpu)),
        context(nb::cast<Context>(warm.attr("context"))),
        steps(nb::cast<std::vector<const Step*>>(warm.attr("steps"))),
        allocate_scratch(warm.attr("allocate_scratch")) {}

  nb::object kept;  // The steps, and all that the key has by its address.
  nb::object allocate_result, result_format, compute;
  int gpu;
  Context context;
  std::vector<const Step*> steps;
  nb::object allocate_scratch;
};

// Returns `out`, or else a new result, whose address is put in the table. None declines.
nb::object result_of(const WarmOp& warm, nb::handle out, Table& table) {
  if (!out.is_none()) return nb::borrow(out);
  const std::optional<NewArray> made = new_array(warm.allocate_result);
  if (!made) return nb::none();
  table[0] = made->address;
  if (warm.result_format.is_none()) return made->object;
  return Quantized::make(made->object, warm.result_format);
}

// Queues the steps on the library's current stream, or declines.
bool launch(const WarmOp& warm, OpCall& call) {
  const Stream stream = current_stream(*call.array_type, warm.gpu);
  std::optional<NewArray> scratch;  // The library reuses it in stream order, so it can go at once.
  if (!warm.allocate_scratch.is_none()) {
    if (!capture_of(stream)) scratch = new_array(warm.allocate_scratch);
    if (!scratch) return false;
    call.table.end()[-2] = scratch->address;
  }
  Frame frame{std::move(call.table), {stream}, warm.context};
  const WithoutGil released;
  for (const Step* const step : warm.steps)
    step->run(frame);
  return true;
}

class WarmOps {
 public:
  // `apply_cold` takes the calls that `apply` declines, and has the same arguments.
  explicit WarmOps(nb::callable apply_cold) : apply_cold_(std::move(apply_cold)) {}

  nb::object apply(nb::handle op, nb::handle given, nb::handle out, const nb::args& settings) {
    const nb::tuple operands(given);
    OpCall call;
    if (const auto warm = find(call, op, operands, out, settings)) {
      const InContext scope(warm->context);
      const nb::object result = result_of(*warm, out, call.table);
      if (!result.is_none() && warm->gpu == kOnCpu) {
        return unless_python_has_ended([&] { return warm->compute(result, operands); });
      }
      if (!result.is_none() && launch(*warm, call)) return result;
    }
    return unless_python_has_ended([&] { return apply_cold_(op, operands, out, *settings); });
  }

  // For a caller that runs the op itself. None declines.
  nb::object result(nb::handle op, const nb::tuple& operands, nb::handle out,
                    const nb::tuple& settings) {
    OpCall call;
    const auto warm = find(call, op, operands, out, settings);
    if (!warm) return nb::none();
    const InContext scope(warm->context);
    return result_of(*warm, out, call.table);
  }

  void remember(nb::handle op, const nb::tuple& operands, nb::handle out, const nb::tuple& settings,
                nb::handle warm) {
    OpCall call;
    if (!call.read(op, operands, out, settings)) return;
    cache_.put(call.key, std::make_shared<const WarmOp>(warm, op, settings));
  }

 private:
  std::shared_ptr<const WarmOp> find(OpCall& call, nb::handle op, const nb::tuple& operands,
                                     nb::handle out, const nb::tuple& settings) {
    if (tracer || !call.read(op, operands, out, settings)) return nullptr;
    const auto* const found = cache_.find(call.key);
    return found ? *found : nullptr;
  }

  const nb::callable apply_cold_;
  WarmCache<std::shared_ptr<const WarmOp>> cache_;
};

}  // namespace

void bind_warm_ops(nb::module_& module) {
  module.def("register_quantized", [](nb::type_object type) { Quantized::type = type.release(); });
  nb::class_<WarmOps>(module, "WarmOps")
      .def(nb::init<nb::callable>())
      .def("apply", &WarmOps::apply, nb::arg(), nb::arg(), nb::arg().none(), "settings"_a)
      .def("result", &WarmOps::result, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("remember", &WarmOps::remember, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg());
}

}  // namespace allreduce::host
