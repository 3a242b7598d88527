#include "host/arrays.h"

#include <nanobind/ndarray.h>

#include <algorithm>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/ndarraytypes.h>

#include "host/module.h"

namespace allreduce::host {

// DLPack's C exchange interface, as of its major version 1: `DLPackExchangeAPI` in dlpack.h.
struct DlpackExchange {
  u32 major_version;
  u32 minor_version;
  const DlpackExchange* older;
  void* owning_functions[3];
  int (*view_of)(void* array, nb::dlpack::dltensor* view);
  int (*current_stream)(int device_type, int device, Stream* stream);
};

enum class Library { numpy, cupy, pytorch };

struct ArrayType {
  Library library;
  nb::handle current_stream;  // Takes a GPU's index. It serves where there is no `exchange`.
  const DlpackExchange* exchange;
};

namespace {

constexpr int kDlpackCpu = 1, kDlpackCuda = 2;

// Never freed, and it keeps the classes alive.
auto& array_types = *new std::unordered_map<PyObject*, ArrayType>();

const DlpackExchange* exchange_of(nb::handle type) {
  const char* const name = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), name)) return nullptr;
  auto* exchange = static_cast<const DlpackExchange*>(PyCapsule_GetPointer(capsule.ptr(), name));
  while (exchange && exchange->major_version != 1)
    exchange = exchange->older;
  return exchange && exchange->view_of ? exchange : nullptr;
}

void register_array_type(nb::type_object type, Library library, nb::callable current_stream) {
  const DlpackExchange* const exchange = library == Library::numpy ? nullptr : exchange_of(type);
  array_types[type.release().ptr()] = {library, current_stream.release(), exchange};
}

// For a number that a library gives, which needs none of `nb::cast`'s conversions.
i64 number(nb::handle integer) {
  const i64 value = PyLong_AsSsize_t(integer.ptr());
  if (value == -1 && PyErr_Occurred()) throw nb::python_error();
  return value;
}

// Builds a view and its key, axis by axis.
class ViewReader {
 public:
  ViewReader(const ArrayType& type, int gpu, u64 address, u32 itemsize, u64 dtype, u64 axes,
             Key& key)
      : view_{&type, gpu,  itemsize, address, itemsize, address, address + itemsize,
              1,     true, true,     0,       0},
        key_(key) {
    key.add(u64(type.library) << 56 | u32(gpu));
    key.add(dtype);
    view_.first_axis_word = key.size();
    key.add(axes);
  }

  // The slowest comes first.
  void add_axis(i64 extent, i64 stride) {
    if (key_.size() == view_.first_axis_word + 1) view_.entries = extent;
    if (extent != 1) {
      view_.is_contiguous &= !has_stride_ || last_stride_ == u64(extent) * u64(stride);
      last_stride_ = stride;
      has_stride_ = true;
    }
    key_.add(extent);
    key_.add(stride);
    view_.bytes *= extent;
    (stride < 0 ? view_.start : view_.end) += u64(extent - 1) * u64(stride);
  }

  // Adds all axes from two tuples, whose strides count units of some bytes.
  std::optional<ArrayView> with_axes(const nb::tuple& shape, const nb::tuple& strides, i64 unit) {
    if (shape.size() != strides.size()) return std::nullopt;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      add_axis(number(shape[axis]), number(strides[axis]) * unit);
    }
    return finish();
  }

  ArrayView with_contiguous_axes(const nb::tuple& shape) {
    key_.add(-1);  // No extent is. It tells that no strides follow.
    for (size_t axis = shape.size(); axis-- > 0;) {
      key_.add(view_.entries = number(shape[axis]));
      view_.bytes *= view_.entries;
    }
    view_.end = view_.start + view_.bytes;
    return finish();
  }

  ArrayView finish() {
    if (view_.bytes == 0) view_.end = view_.start;
    view_.is_contiguous &= !has_stride_ || last_stride_ == view_.itemsize;
    view_.is_contiguous |= view_.bytes == 0;
    view_.axis_words = key_.size() - view_.first_axis_word;
    return view_;
  }

 private:
  ArrayView view_;
  Key& key_;
  bool has_stride_ = false;
  u64 last_stride_ = 0;  // Of the fastest axis so far that is longer than 1.
};

// Equal dtypes need not be one object, as after unpickling.
u64 dtype_key(const PyArray_Descr& dtype) {
  return u64(dtype.type_num) << 8 | u8(dtype.byteorder);
}

// Records, strings and times are not told apart by that.
bool has_key(const PyArray_Descr& dtype) {
  const int number = dtype.type_num;
  return number < NPY_OBJECT || number == NPY_HALF ||
         (number >= NPY_USERDEF && number < NPY_VSTRING);
}

std::optional<ArrayView> read_numpy(const ArrayType& type, nb::handle object, Key& key) {
  auto* const array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const PyArray_Descr& dtype = *PyArray_DESCR(array);
  if (!has_key(dtype)) return std::nullopt;
  key.add(PyArray_CHKFLAGS(array, NPY_ARRAY_WRITEABLE));
  ViewReader reader(type, kOnCpu, reinterpret_cast<u64>(PyArray_DATA(array)), dtype.elsize,
                    dtype_key(dtype), PyArray_NDIM(array), key);
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    reader.add_axis(PyArray_DIM(array, axis), PyArray_STRIDE(array, axis));
  }
  return reader.finish();
}

// CuPy has no exchange interface yet, and `__dlpack__` costs more than these attributes.
std::optional<ArrayView> read_cupy(const ArrayType& type, nb::handle array, Key& key) {
  static Attribute data("data"), ptr("ptr"), device_id("device_id"), dtype("dtype"), ndim("ndim"),
      size("size"), shape("shape"), strides("strides"), is_contiguous("_c_contiguous");
  const nb::object memory = data.of(array), element = dtype.of(array);
  const PyArray_Descr& described = *reinterpret_cast<PyArray_Descr*>(element.ptr());
  if (!has_key(described)) return std::nullopt;
  const u32 axes = number(ndim.of(array));
  ViewReader reader(type, number(device_id.of(memory)), number(ptr.of(memory)), described.elsize,
                    dtype_key(described), axes, key);
  // CuPy builds a list and a tuple for each of `shape` and `strides`, so they are read only at
  // need.
  if (!is_contiguous.of(array).is(Py_True)) {
    return reader.with_axes(nb::tuple(shape.of(array)), nb::tuple(strides.of(array)), 1);
  }
  if (axes != 1) return reader.with_contiguous_axes(nb::tuple(shape.of(array)));
  reader.add_axis(number(size.of(array)), described.elsize);
  return reader.finish();
}

std::optional<ArrayView> read_by_dlpack(const ArrayType& type, nb::handle array, Key& key) {
  nb::dlpack::dltensor tensor;
  if (type.exchange->view_of(array.ptr(), &tensor)) throw nb::python_error();
  const auto [device_type, device] = tensor.device;
  if (device_type != kDlpackCpu && device_type != kDlpackCuda) return std::nullopt;
  const u32 itemsize = tensor.dtype.bits * tensor.dtype.lanes / 8;
  if (itemsize == 0 || (tensor.ndim && !tensor.strides)) return std::nullopt;
  ViewReader reader(type, device_type == kDlpackCpu ? kOnCpu : device,
                    reinterpret_cast<u64>(tensor.data) + tensor.byte_offset, itemsize,
                    read<u32>(&tensor.dtype), tensor.ndim, key);
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    reader.add_axis(tensor.shape[axis], tensor.strides[axis] * itemsize);
  }
  ArrayView view = reader.finish();
  view.may_be_complex = tensor.dtype.code == u8(nb::dlpack::dtype_code::Complex);
  return view;
}

// For a PyTorch that is older than the exchange interface. Its dtypes are never freed.
std::optional<ArrayView> read_by_methods(const ArrayType& type, nb::handle tensor, Key& key) {
  const int gpu = number(tensor.attr("get_device")());
  if (!nb::cast<bool>(tensor.attr(gpu == kOnCpu ? "is_cpu" : "is_cuda"))) return std::nullopt;
  const nb::tuple shape(nb::getattr(tensor, "shape")), strides(tensor.attr("stride")());
  const u32 itemsize = number(tensor.attr("element_size")());
  ViewReader reader(type, gpu, number(tensor.attr("data_ptr")()), itemsize,
                    reinterpret_cast<u64>(tensor.attr("dtype").ptr()), shape.size(), key);
  return reader.with_axes(shape, strides, itemsize);
}

std::optional<ArrayView> read_tensor(const ArrayType& type, nb::handle tensor, Key& key) {
  // DLPack cannot tell of a lazy negation or conjugation.
  static const nb::handle kIsNeg = interned("is_neg"), kIsConj = interned("is_conj");
  static const nb::handle kDtype = interned("dtype");
  if (!tensor.attr(kIsNeg)().is(Py_False)) return std::nullopt;
  const auto view = (type.exchange ? read_by_dlpack : read_by_methods)(type, tensor, key);
  if (view && view->may_be_complex && !tensor.attr(kIsConj)().is(Py_False)) return std::nullopt;
  // DLPack gives PyTorch's narrower integers, such as uint4, as uint8.
  if (view && view->itemsize == 1) key.add(reinterpret_cast<u64>(tensor.attr(kDtype).ptr()));
  const bool has_no_memory = view && view->bytes && !view->address;  // As a DTensor has none.
  return has_no_memory ? std::nullopt : view;
}

}  // namespace

const ArrayType* find_array_type(nb::handle kind) {
  const auto found = array_types.find(kind.ptr());
  return found == array_types.end() ? nullptr : &found->second;
}

std::optional<ArrayView> read_array(nb::handle array, Key& key) {
  const ArrayType* const type = find_array_type(array.type());
  if (!type) return std::nullopt;
  if (type->library == Library::numpy) return read_numpy(*type, array, key);
  try {
    if (type->library == Library::pytorch) return read_tensor(*type, array, key);
    return (type->exchange ? read_by_dlpack : read_cupy)(*type, array, key);
  } catch (const nb::python_error& error) {  // As for a sparse tensor. Python reads it again.
    if (!error.matches(PyExc_Exception)) throw;
  }
  return std::nullopt;
}

std::optional<ArrayView> read_array_of_any_length(nb::handle array, Key& key) {
  const std::optional<ArrayView> view = read_array(array, key);
  if (!view) return view;
  if (view->is_contiguous)
    key.erase(view->first_axis_word, view->first_axis_word + view->axis_words);
  key.add(view->is_contiguous);
  return view;
}

bool may_overlap(std::vector<Span>& spans) {
  const auto is_lower = [](const Span& one, const Span& other) { return one.start < other.start; };
  std::sort(spans.begin(), spans.end(), is_lower);
  u64 end_of_any = 0, end_of_written = 0;
  for (const auto& [start, end, is_written] : spans) {
    if (start < (is_written ? end_of_any : end_of_written)) return true;
    end_of_any = std::max(end_of_any, end);
    if (is_written) end_of_written = std::max(end_of_written, end);
  }
  return false;
}

std::optional<Stream> read_stream(nb::handle stream) {
  static const nb::handle kOfPytorch = interned("cuda_stream"), kOfCupy = interned("ptr");
  nb::object handle = nb::borrow(stream);
  if (!PyLong_CheckExact(stream.ptr())) {
    handle = nb::getattr(stream, nb::hasattr(stream, kOfPytorch) ? kOfPytorch : kOfCupy, stream);
  }
  Stream found = 0;
  if (!PyLong_CheckExact(handle.ptr()) || !nb::try_cast(handle, found)) return std::nullopt;
  return found;
}

Stream current_stream(const ArrayType& type, int gpu) {
  if (!type.exchange) {
    static Attribute ptr("ptr");
    const nb::object index = nb::steal(PyLong_FromLong(gpu));
    const nb::object current = checked(PyObject_CallOneArg(type.current_stream.ptr(), index.ptr()));
    return number(type.library == Library::cupy ? ptr.of(current) : current);
  }
  Stream stream = 0;
  if (type.exchange->current_stream(kDlpackCuda, gpu, &stream)) throw nb::python_error();
  return stream;
}

void bind_arrays(nb::module_& module) {
  nb::enum_<Library>(module, "Library")
      .value("numpy", Library::numpy)
      .value("cupy", Library::cupy)
      .value("pytorch", Library::pytorch);
  module.def("register_array_type", register_array_type);
}

}  // namespace allreduce::host
