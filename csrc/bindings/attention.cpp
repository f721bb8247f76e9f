// Checks every type, shape and index of a sparse attention call, then runs it without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <sys/mman.h>

#include <array>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "cpu/sparse_attention.h"

namespace nb = nanobind;

namespace stagebench {
namespace {

using Table = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Array = nb::ndarray<nb::device::cpu>;

void require(bool holds, const char* name, const char* fault) {
  if (!holds) throw std::invalid_argument(std::string("sparse attention: ") + name + " " + fault);
}

template <class T, size_t Dims>
T* checked_data(const Array& array, const char* name, std::array<int64_t, Dims> shape) {
  require(array.is_valid() && array.dtype() == nb::dtype<std::remove_const_t<T>>(), name,
          "has the wrong type");
  require(array.ndim() == Dims, name, "has the wrong number of dimensions");
  for (size_t dim = 0; dim < Dims; ++dim) {
    require(static_cast<int64_t>(array.shape(dim)) == shape[dim], name,
            "does not fit the pattern and the other operands");
  }
  require(shape.back() <= 1 || array.stride(Dims - 1) == 1, name,
          "is not contiguous along its last dimension");
  return static_cast<T*>(array.data());
}

// A large result is fresh memory, and faulting it in 4 KiB at a time takes longer than computing it.
void prefer_huge_pages([[maybe_unused]] const Array& result) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 4096, kHugePage = 2 << 20;
  if (result.nbytes() < 2 * kHugePage) return;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(result.data()) + kPage - 1) / kPage * kPage;
  madvise(reinterpret_cast<void*>(begin), result.nbytes() - kPage, MADV_HUGEPAGE);  // only a hint
#endif
}

template <class T>
class Call {
 public:
  Call(const Table& table, const Array& q, const Array& k, const Array& v, const Array& weights, double scale,
       const Array& seeds, double dropout_p) {
    check_pattern_table(table.data(), table.size());
    require(q.ndim() == 4 && v.ndim() == 4, "q or v", "has the wrong number of dimensions");
    require(q.size() > 0 && v.size() > 0, "q or v", "is empty");
    operands.pattern = view_pattern_table(table.data());
    operands.batch = q.shape(0);
    operands.heads = q.shape(1);
    operands.key_dim = q.shape(3);
    operands.value_dim = v.shape(3);
    operands.scale = static_cast<T>(scale);
    operands.q = like_q<const T>(q, "q");
    operands.k = like_k<const T>(k, "k");
    operands.v = like_v<const T>(v, "v");
    operands.weights = contiguous_pairs(weights, "weights").data;
    operands.dropout = {{}, static_cast<T>(dropout_p)};
    if (!seeds.is_valid()) return;
    operands.dropout.seeds = {checked_data<const float, 3>(
                                  seeds, "seeds", {operands.batch, operands.heads, operands.pattern.queries}),
                              seeds.stride(0), seeds.stride(1)};
  }

  template <class U>
  HeadsView<U> like_q(const Array& array, const char* name) const {
    return heads<U>(array, name, operands.pattern.queries, operands.key_dim);
  }

  template <class U>
  HeadsView<U> like_k(const Array& array, const char* name) const {
    return heads<U>(array, name, operands.pattern.keys, operands.key_dim);
  }

  template <class U>
  HeadsView<U> like_v(const Array& array, const char* name) const {
    return heads<U>(array, name, operands.pattern.keys, operands.value_dim);
  }

  template <class U>
  HeadsView<U> like_out(const Array& array, const char* name) const {
    return heads<U>(array, name, operands.pattern.queries, operands.value_dim);
  }

  template <class U>
  PairsView<U> pairs(const Array& array, const char* name) const {
    U* data = checked_data<U, 3>(array, name, {operands.batch, operands.heads, operands.pattern.pairs});
    return {data, array.stride(0), array.stride(1)};
  }

  PairsView<T> contiguous_pairs(const Array& array, const char* name) const {
    const PairsView<T> view = pairs<T>(array, name);
    const int64_t count = operands.pattern.pairs;
    const bool packed = (operands.heads == 1 || view.head_stride == count) &&
                        (operands.batch == 1 || view.batch_stride == operands.heads * count);
    require(packed || count == 0, name, "is not contiguous");
    return view;
  }

  SparseOperands<T> operands;

 private:
  template <class U>
  HeadsView<U> heads(const Array& array, const char* name, int64_t positions, int64_t dim) const {
    U* data = checked_data<U, 4>(array, name, {operands.batch, operands.heads, positions, dim});
    return {data, array.stride(0), array.stride(1), array.stride(2)};
  }
};

// Calls body(Call<float> or Call<double>), by q's type.
template <class Body>
void with_call(const Table& table, const Array& q, const Array& k, const Array& v, const Array& weights,
               double scale, const Array& seeds, double dropout_p, int threads, Body body) {
  require(threads >= 1 && threads <= 4096, "the number of threads", "is out of range");
  const nb::gil_scoped_release release;
  if (q.dtype() == nb::dtype<double>()) {
    body(Call<double>(table, q, k, v, weights, scale, seeds, dropout_p));
  } else {
    body(Call<float>(table, q, k, v, weights, scale, seeds, dropout_p));
  }
}

void forward(const Table& table, const Array& q, const Array& k, const Array& v, const Array& weights,
             double scale, const Array& seeds, double dropout_p, int threads, const Array& bias,
             const Array& out) {
  with_call(table, q, k, v, weights, scale, seeds, dropout_p, threads, [&]<class T>(const Call<T>& call) {
    const SparseForward<T> pass{
        bias.is_valid() ? call.template pairs<const T>(bias, "bias") : PairsView<const T>{},
        call.template like_out<T>(out, "out")};
    for (const Array* result : {&out, &weights}) prefer_huge_pages(*result);
    threaded_sparse_forward(call.operands, pass, threads);
  });
}

void backward(const Table& table, const Array& q, const Array& k, const Array& v, const Array& weights,
              double scale, const Array& seeds, double dropout_p, int threads, const Array& grad_out,
              const Array& grad_q, const Array& grad_k, const Array& grad_v, const Array& grad_bias) {
  with_call(table, q, k, v, weights, scale, seeds, dropout_p, threads, [&]<class T>(const Call<T>& call) {
    const SparseBackward<T> pass{
        call.template like_out<const T>(grad_out, "grad_out"), call.template like_q<T>(grad_q, "grad_q"),
        call.template like_k<T>(grad_k, "grad_k"), call.template like_v<T>(grad_v, "grad_v"),
        grad_bias.is_valid() ? call.contiguous_pairs(grad_bias, "grad_bias") : PairsView<T>{}};
    for (const Array* result : {&grad_q, &grad_k, &grad_v}) prefer_huge_pages(*result);
    threaded_sparse_backward(call.operands, pass, threads);
  });
}

}  // namespace

void bind_attention(nb::module_& module) {
  const auto array = [](const char* name) { return nb::arg(name).noconvert(); };
  module.def("sparse_attention_forward", forward, array("table"), array("q"), array("k"), array("v"),
             array("weights"), nb::arg("scale"), array("seeds").none(), nb::arg("dropout_p"),
             nb::arg("threads"), array("bias").none(), array("out"));
  module.def("sparse_attention_backward", backward, array("table"), array("q"), array("k"), array("v"),
             array("weights"), nb::arg("scale"), array("seeds").none(), nb::arg("dropout_p"),
             nb::arg("threads"), array("grad_out"), array("grad_q"), array("grad_k"), array("grad_v"),
             array("grad_bias").none());
}

}  // namespace stagebench
