// Matrix products through oneDNN, which uses the widest instructions of any vendor's processor.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <array>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>

#include "kernels/cpu/product.h"

namespace braid::kernels {
namespace {

using at::Tensor;

// Packed micro-batches bring new shapes at every step, and each shape's generated code takes memory.
constexpr int most_cached_products = 128;

const dnnl::engine& engine() {
  static const dnnl::engine cpu = [] {
    dnnl::set_primitive_cache_capacity(most_cached_products);
    return dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return cpu;
}

dnnl::memory::desc describe(const Tensor& matrix) {
  if (!matrix.defined()) {
    return {};
  }
  const auto type =
      matrix.scalar_type() == at::kFloat ? dnnl::memory::data_type::f32 : dnnl::memory::data_type::bf16;
  if (matrix.dim() == 1) {
    return {{1, matrix.size(0)}, type, dnnl::memory::format_tag::ab};
  }
  // LibTorch leaves the stride of a dimension of size one arbitrary; oneDNN wants it dense.
  if (matrix.is_contiguous()) {
    return {matrix.sizes().vec(), type, dnnl::memory::format_tag::ab};
  }
  return {matrix.sizes().vec(), type, matrix.strides().vec()};
}

// Each instruction set's code includes the bits of those that it extends.
bool processor_has(dnnl::cpu_isa instructions) {
  const auto needed = static_cast<unsigned>(instructions);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) == needed;
}

// A product of one shape, ready to run on any operands of that shape.
class Product {
 public:
  Product(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
    dnnl::primitive_attr attributes;
    // oneDNN's own scratch memory would be shared by ranks that are threads, and escape the pool.
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    if (options.accumulate) {
      dnnl::post_ops sum;
      sum.append_sum();
      attributes.set_post_ops(sum);
    }
    const dnnl::matmul::primitive_desc description(engine(), describe(a), describe(b), describe(options.bias),
                                                   describe(out), attributes);
    primitive_ = dnnl::matmul(description);
    scratch_bytes_ = static_cast<int64_t>(description.scratchpad_desc().get_size());
    const auto bind = [&](int argument, const dnnl::memory::desc& layout) {
      if (!layout.is_zero()) {
        arguments_.emplace(argument, dnnl::memory(layout, engine(), DNNL_MEMORY_NONE));
      }
    };
    bind(DNNL_ARG_SRC, description.src_desc());
    bind(DNNL_ARG_WEIGHTS, description.weights_desc());
    bind(DNNL_ARG_BIAS, description.bias_desc());
    bind(DNNL_ARG_DST, description.dst_desc());
    bind(DNNL_ARG_SCRATCHPAD, description.scratchpad_desc());
  }

  void run(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias) {
    const Tensor scratch = at::empty({scratch_bytes_}, at::kByte);
    const auto point = [&](int argument, const Tensor& tensor) {
      if (const auto found = arguments_.find(argument); found != arguments_.end()) {
        found->second.set_data_handle(tensor.data_ptr());
      }
    };
    point(DNNL_ARG_SRC, a);
    point(DNNL_ARG_WEIGHTS, b);
    point(DNNL_ARG_BIAS, bias);
    point(DNNL_ARG_DST, out);
    point(DNNL_ARG_SCRATCHPAD, scratch);
    primitive_.execute(stream_, arguments_);
    stream_.wait();
  }

 private:
  dnnl::matmul primitive_;
  dnnl::stream stream_{engine()};
  std::unordered_map<int, dnnl::memory> arguments_;
  int64_t scratch_bytes_;
};

}  // namespace

bool cpu::has_fast_bf16() { return processor_has(dnnl::cpu_isa::avx512_core_bf16); }

// Without AVX-512, oneDNN packs the right operand only if it is transposed, and otherwise runs up to a third
// slower than LibTorch. Its older implementation is no alternative: it shares symbols with LibTorch's own
// oneDNN, and silently becomes the reference loop.
bool cpu::product_suits(const Tensor& b) {
  return b.stride(1) != 1 || processor_has(dnnl::cpu_isa::avx512_core);
}

void cpu::product(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  using Shape = std::array<int64_t, 13>;
  thread_local std::map<Shape, Product> products;
  const Shape shape{a.size(0),
                    a.size(1),
                    b.size(1),
                    a.stride(0),
                    a.stride(1),
                    b.stride(0),
                    b.stride(1),
                    out.stride(0),
                    a.element_size(),
                    out.element_size(),
                    options.accumulate ? 1 : 0,
                    options.bias.defined() ? 1 : 0,
                    at::get_num_threads()};
  if (products.size() >= most_cached_products && !products.contains(shape)) {
    products.clear();
  }
  products.try_emplace(shape, out, a, b, options).first->second.run(out, a, b, options.bias);
}

}  // namespace braid::kernels
