// Replaces torch's CUDA kernels: each allocates its outputs and queues the CPU's kernel on the same
// memory.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/PhiloxCudaState.h>
#include <ATen/ops/copy_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

#include "device.h"

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Stack = torch::jit::Stack;

namespace {
// The paced device, in operations and bytes per nanosecond.
constexpr double FP32_RATE = 15e3, TF32_RATE = 80e3, HALF_RATE = 180e3, BANDWIDTH = 1200,
                 SHORTEST_NS = 2000;
const double SPEED = std::getenv("SIMGPU_SPEED") ? std::atof(std::getenv("SIMGPU_SPEED")) : 1;

struct Unseen {  // Work on the device is hidden from autograd, autocast and the profiler.
    c10::impl::ForceDispatchKeyGuard keys{c10::DispatchKeySet(DispatchKey::BackendSelect),
                                          c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                              c10::autocast_dispatch_keyset | c10::python_ks};
    at::DisableRecordFunctionGuard records;
};

template <class F>
void each_tensor(const IValue& value, F&& visit) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isList())
        for (auto& item : value.toListRef()) each_tensor(item, visit);
}
template <class F>
IValue mapped(const IValue& value, F&& change) {
    if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
    if (!value.isList() || value.isIntList() || value.isSymIntList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (auto& item : value.toListRef()) list.push_back(mapped(item, change));
    return list;
}
template <class F>
Stack mapped(const Stack& values, c10::Device device, F&& change) {
    Stack changed;
    changed.reserve(values.size());
    for (auto& value : values)
        changed.push_back(value.isDevice() ? IValue(device) : mapped(value, change));
    return changed;
}

// The same bytes, as a CPU tensor that does not own them. A host argument is copied, as a launch
// copies it.
Tensor on_host(const Tensor& t) {
    if (!t.is_cuda()) {
        Unseen unseen;
        Tensor copy = t.clone();
        if (t.unsafeGetTensorImpl()->is_wrapped_number())
            copy.unsafeGetTensorImpl()->set_wrapped_number(true);
        return copy;
    }
    c10::Storage storage({}, t.storage().nbytes(), {t.storage().mutable_data(), at::kCPU},
                         c10::GetCPUAllocator(), true);
    Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(DispatchKey::CPU), t.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
    return alias;
}
Tensor as_meta(const Tensor& t) {
    return t.is_cuda() || t.dim()
               ? Tensor(at::detail::empty_strided_meta(t.sizes(), t.strides(), t.scalar_type()))
               : t;
}
Tensor outline(const Tensor& t) {
    return t.is_non_overlapping_and_dense()
               ? at::detail::empty_strided_meta(t.sizes(), t.strides(), t.scalar_type())
               : at::detail::empty_meta(t.sizes(), t.scalar_type());
}

// The CPU's own dropout would draw from the host's generator.
void compute(const c10::OperatorHandle& op, Stack& stack, std::optional<uint64_t> seed) {
    if (seed) {
        auto generator = at::make_generator<at::CPUGeneratorImpl>(*seed ^ *seed >> 32);
        auto& arguments = op.schema().arguments();
        for (size_t n = 0; n < arguments.size(); n++)
            if (arguments[n].name() == "generator") stack[n] = generator;
        if (op.schema().name() == "aten::native_dropout") {
            Tensor input = stack[0].toTensor();
            double kept = 1 - stack[1].toDouble();
            Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept, generator);
            stack = {input * mask * (kept ? 1 / kept : 0), mask};
            return;
        }
    }
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
}

struct Plan {
    Stack arguments, results;
    const char* kernel;
    double modelled_ns;
};  // In outline.

void describe(std::string& key, const IValue& value, bool with_numbers) {
    auto put = [&](auto number) { key.append((const char*)&number, sizeof number); };
    if (value.isTensor() && value.toTensor().defined()) {
        auto& t = value.toTensor();
        put(t.scalar_type()), put(t.dim()), put(t.unsafeGetTensorImpl()->is_wrapped_number());
        for (int n = 0; n < t.dim(); n++) put(t.size(n)), put(t.stride(n));
    } else if (value.isList()) {
        put(value.toListRef().size());
        for (auto& item : value.toListRef()) describe(key, item, with_numbers);
    } else if (value.isInt())
        put(value.toInt());
    else if (value.isBool())
        put(value.toBool());
    else if (value.isDouble())
        put(with_numbers ? value.toDouble() : 0.0);
    else if (value.isString())
        key += value.toStringRef();
    key += ';';
}

void estimate(const std::string& name, Plan& plan) {
    std::vector<Tensor> in, out;
    double bytes = 0, operations = 0;
    for (auto& each : plan.arguments) each_tensor(each, [&](auto& t) { in.push_back(t); });
    for (auto& each : plan.results)
        each_tensor(each, [&](auto& t) { out.push_back(t), bytes += t.nbytes(); });
    bool gathers = name.find("index") != name.npos || name == "aten::gather";
    for (auto& t : in) bytes += gathers ? 0 : t.nbytes();
    if (name == "aten::mm" || name == "aten::bmm")
        operations = 2.0 * out[0].numel() * in[0].size(-1);
    if (name == "aten::addmm" || name == "aten::baddbmm")
        operations = 2.0 * out[0].numel() * in[1].size(-1);
    if (name == "aten::convolution")
        operations = 2.0 * out[0].numel() * in[1].numel() / in[1].size(0);
    if (name == "aten::convolution_backward")
        operations = 4.0 * in[0].numel() * in[2].numel() / in[2].size(0);
    bool half = operations && in[1].element_size() == 2, tf32 = false;
    if (operations)
        tf32 = at::globalContext().float32Precision(
                   at::Float32Backend::CUDA,
                   name[6] == 'c' ? at::Float32Op::CONV : at::Float32Op::MATMUL) ==
               at::Float32Precision::TF32;
    plan.modelled_ns =
        (SHORTEST_NS + std::max(bytes / BANDWIDTH, operations / (half   ? HALF_RATE
                                                                 : tf32 ? TF32_RATE
                                                                        : FP32_RATE))) /
        SPEED;
    plan.kernel = strdup(("simgpu_" + (!operations ? name.substr(6)
                                       : half      ? "s16816gemm_f16"
                                       : tf32      ? "tensorop_s1688gemm_tf32"
                                                   : "sgemm"))
                             .c_str());
}

// Learns the outputs' shapes, once for each shape of inputs, by running the operator on copies.
Plan rehearse(const c10::OperatorHandle& op, const Stack& given, bool makes_outputs) {
    Unseen unseen;
    Stack arguments = mapped(given, at::kMeta, as_meta), results;
    bool known = !makes_outputs;
    if (!known && simgpu::paced() && op.hasComputedKernelForDispatchKey(DispatchKey::Meta)) try {
            results = arguments,
            op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::Meta), &results), known = true;
        } catch (const std::exception&) {
        }
    if (!known) {
        if (!simgpu::paced()) simgpu::drain();
        results = arguments = mapped(given, at::kCPU, [](auto& t) {
            return !t.is_cuda()      ? on_host(t)
                   : simgpu::paced() ? at::zeros_like(on_host(t))
                                     : on_host(t).clone();
        });
        compute(op, results, 1);
    }
    Plan plan{mapped(arguments, at::kMeta, outline), mapped(results, at::kMeta, outline)};
    return estimate(op.schema().name(), plan), plan;
}

c10::Device device_of(const std::string& name, const Stack& given) {
    std::optional<c10::Device> found;
    bool takes_host_tensors = name.find("index") != name.npos || name.find("ctc") != name.npos;
    for (auto& value : given) {
        if (value.isDevice()) found = value.toDevice();
        each_tensor(value, [&](auto& t) {
            if (!t.is_cuda() &&
                (!t.dim() || takes_host_tensors || name.find("_foreach") != name.npos))
                return;
            TORCH_CHECK(!found || *found == t.device(),
                        "Expected all tensors to be on the same device, in ", name);
            found = t.device();
        });
    }
    return *found;
}

bool depends_on_values(const c10::OperatorHandle& op, const Stack& given) {
    if (op.schema().name() != "aten::index")
        return op.hasTag(at::Tag::dynamic_output_shape) ||
               op.hasTag(at::Tag::data_dependent_output);
    bool masked = false;
    each_tensor(given[1], [&](auto& t) { masked |= t.element_size() == 1; });
    return masked;
}

// Gives each result: the argument that it aliases, or new memory shaped like its outline.
Stack allocate(const c10::FunctionSchema& schema, const Stack& given, const Plan& plan,
               c10::Device device, std::vector<Tensor>& fresh) {
    auto& arguments = schema.arguments();
    for (size_t n = 0; n < given.size(); n++)
        if (arguments[n].is_out() && given[n].isTensor() &&
            given[n].toTensor().sizes() != plan.arguments[n].toTensor().sizes())
            given[n].toTensor().resize_(plan.arguments[n].toTensor().sizes());
    Stack results;
    for (size_t n = 0; n < schema.returns().size(); n++) {
        if (auto alias = schema.returns()[n].alias_info()) {
            size_t at = 0;
            while (!arguments.at(at).alias_info() ||
                   arguments[at].alias_info()->beforeSets() != alias->beforeSets())
                at++;
            results.push_back(given[at]);
        } else
            results.push_back(mapped(plan.results[n], [&](auto& t) {
                Tensor made = at::empty_strided(t.sizes(), t.strides(), t.options().device(device));
                return fresh.push_back(on_host(made)), made;
            }));
    }
    return results;
}
void deliver(const c10::FunctionSchema& schema, const Stack& results,
             const std::vector<Tensor>& fresh) {
    size_t next = 0;
    for (size_t n = 0; n < results.size(); n++)
        if (!schema.returns()[n].alias_info())
            each_tensor(results[n], [&](auto& t) { fresh.at(next++).copy_(t); });
}

void launch(const c10::OperatorHandle& op, Stack* stack) {
    auto& schema = op.schema();
    auto& name = schema.name();
    Stack given = torch::jit::pop(*stack, schema.arguments().size());
    c10::cuda::CUDAGuard guard(device_of(name, given));
    auto device = guard.current_device();
    auto stream = c10::cuda::getCurrentCUDAStream();
    std::vector<Tensor> fresh;
    auto finish = [&](Stack results) {
        stack->insert(stack->end(), results.begin(), results.end());
    };

    if (depends_on_values(op, given)) {
        C10_CUDA_CHECK(simgpu::launch(stream, "simgpu_count", SHORTEST_NS, nullptr));
        c10::cuda::stream_synchronize(stream);
        Plan plan{mapped(given, at::kCPU, on_host)};
        {
            Unseen unseen;
            compute(op, plan.results = plan.arguments, {});
        }
        Stack results = allocate(schema, given, plan, device, fresh);
        Unseen unseen;
        for (size_t n = 0; n < given.size(); n++)
            if (schema.arguments()[n].is_out())
                on_host(given[n].toTensor()).copy_(plan.arguments[n].toTensor());
        return deliver(schema, plan.results, fresh), finish(results);
    }

    static auto& plans = *new std::unordered_map<std::string, Plan>;
    static std::mutex plans_lock;
    std::string key = name + schema.overload_name();
    key +=
        char(at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL));
    for (auto& value : given) describe(key, value, name.find("range") != name.npos);
    std::unique_lock held(plans_lock);
    auto found = plans.find(key);
    if (found == plans.end()) {
        held.unlock();
        bool makes_outputs = false;
        for (auto& each : schema.returns()) makes_outputs |= !each.alias_info();
        for (auto& each : schema.arguments()) makes_outputs |= each.is_out();
        Plan made = rehearse(op, given, makes_outputs);
        held.lock();
        found = plans.emplace(key, std::move(made)).first;
    }
    const Plan& plan = found->second;
    held.unlock();
    Stack results = allocate(schema, given, plan, device, fresh);

    std::optional<at::PhiloxCudaState> draw;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) {
        at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator();
        for (auto& value : given)
            if (value.isGenerator()) generator = value.toGenerator();
        std::lock_guard using_it(generator.mutex());
        draw = at::check_generator<at::CUDAGeneratorImpl>(generator)->philox_cuda_state(4);
    }
    bool computes = true;
    if (simgpu::paced()) {  // Only what small indices and masks need.
        bool real = name != "aten::fill_";
        size_t bytes = 0;
        for (auto& each : given) each_tensor(each, [&](auto& t) { bytes += t.nbytes(); });
        for (auto& each : results)
            each_tensor(each, [&](auto& t) { real &= t.is_floating_point(); });
        computes = !real && bytes <= 128 << 10;
    }
    std::function<void()> run = [fresh] {
        for (auto& t : fresh)
            if (t.numel() && t.nbytes() <= (t.is_floating_point() ? 4096 : 1 << 20))
                memset(t.data_ptr(), 0, t.nbytes());
    };
    if (computes)
        run = [op, draw, fresh, arguments = mapped(given, at::kCPU, on_host)] {
            Unseen unseen;
            std::optional<uint64_t> seed;
            if (auto& d = draw)
                seed = (d->captured_ ? *d->seed_.ptr : d->seed_.val) * 0x9E3779B97F4A7C15 +
                       (d->captured_ ? *d->offset_.ptr + d->offset_intragraph_ : d->offset_.val);
            Stack values = arguments;
            try {
                compute(op, values, seed), deliver(op.schema(), values, fresh);
            } catch (const std::exception&) {
                if (!simgpu::paced()) throw;
            }
        };
    C10_CUDA_CHECK(simgpu::launch(stream, plan.kernel, plan.modelled_ns, std::move(run)));
    finish(std::move(results));
}

// Between host and device, torch's own code runs. Between devices, the copy goes through the host.
void copy(const c10::OperatorHandle& op, Stack* stack) {
    Tensor to = torch::jit::peek(*stack, 0, 3).toTensor(),
           from = torch::jit::peek(*stack, 1, 3).toTensor();
    if (to.device() == from.device()) return launch(op, stack);
    at::native::copy_(to, to.is_cuda() && from.is_cuda() ? from.cpu() : from,
                      stack->back().toBool());
    torch::jit::drop(*stack, 2);
}

// These two exist for CUDA alone.
using Bias = const std::optional<Tensor>&;
Tensor biased(const Tensor& gates, Bias bias) {
    return bias && bias->defined() ? gates + *bias : gates;
}
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input, const Tensor& hidden,
                                             const Tensor& cell, Bias input_bias,
                                             Bias hidden_bias) {
    auto gates = (biased(input, input_bias) + biased(hidden, hidden_bias)).chunk(4, 1);
    Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
    return {gates[3].sigmoid() * next.tanh(), next, Tensor()};
}
std::tuple<Tensor, Tensor> gru_cell(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                    Bias input_bias, Bias hidden_bias) {
    auto i = biased(input, input_bias).chunk(3, 1), h = biased(hidden, hidden_bias).chunk(3, 1);
    Tensor fresh = (i[2] + (i[0] + h[0]).sigmoid() * h[2]).tanh();
    return {(state - fresh) * (i[1] + h[1]).sigmoid() + fresh, Tensor()};
}

struct Quiet : c10::WarningHandler {
    void process(const c10::Warning&) override {}
};
const bool installed = [] {
    Quiet quiet;
    c10::WarningUtils::WarningHandlerGuard overriding(&quiet);
    const std::set<std::string> kept{"empty",
                                     "empty_strided",
                                     "resize_",
                                     "set_",
                                     "record_stream",
                                     "is_set_to",
                                     "_local_scalar_dense",
                                     "_efficientzerotensor",
                                     "_fused_sdp_choice",
                                     "is_pinned",
                                     "_pin_memory",
                                     "_thnn_fused_lstm_cell",
                                     "_thnn_fused_gru_cell"};
    auto& library =
        *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
    for (auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
        auto op = c10::Dispatcher::singleton().findSchema(name);
        if (!op || name.name.rfind("aten::", 0) || kept.count(name.name.substr(6))) continue;
        bool is_view = false,
             convolves = name.overload_name.empty() && (name.name == "aten::convolution" ||
                                                        name.name == "aten::convolution_backward");
        for (auto& each : op->schema().returns())
            is_view |= each.alias_info() && !each.alias_info()->isWrite();
        if (!is_view && (convolves || op->hasKernelForDispatchKey(DispatchKey::CUDA)))
            library.impl(toString(name).c_str(),
                         torch::CppFunction::makeFromBoxedFunction<&launch>());
    }
    library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy>());
    for (auto key : {DispatchKey::CUDA, DispatchKey::AutogradCUDA}) {
        auto& cells = *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
        cells.impl("_thnn_fused_lstm_cell", lstm_cell),
            cells.impl("_thnn_fused_gru_cell", gru_cell);
    }
    return true;
}();
}  // namespace
