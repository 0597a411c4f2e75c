// The module tailrace.ops.cpu._native. Arrays cross without a copy; the GIL is released for all work.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <climits>

#include "ops/ops.h"
#include "ops/sampler.h"
#include "runtime/limits.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tailrace;

namespace {

template <class T, int DIMENSIONS>
using Array = nb::ndarray<T, nb::ndim<DIMENSIONS>, nb::c_contig, nb::device::cpu>;
using Integers = Array<const int32_t, 1>;
using Vector = Array<const float, 1>;
using Input = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using Output = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;

template <class Values>
Tensor tensor_of(const Values& array) {
  require(array.shape(1) <= 1 || array.stride(1) == 1, "a row's floats must be next to each other");
  return {const_cast<float*>(array.data()), array.stride(0), int(array.shape(1)), int(array.shape(0))};
}

std::vector<float> copy_of(const std::optional<Vector>& values) {
  return values ? std::vector<float>(values->data(), values->data() + values->size()) : std::vector<float>();
}

std::span<const int32_t> span_of(const std::optional<Integers>& values) {
  return values ? std::span(values->data(), values->size()) : std::span<const int32_t>();
}

using GateNumbers = std::optional<std::array<float, 4>>;

Gate gate_of(const GateNumbers& numbers) { return numbers ? std::bit_cast<Gate>(*numbers) : Gate(); }

// Keeps alive the arrays that its ops point into.
struct BoundSegment {
  explicit BoundSegment(const Device& device) : segment(device) {}

  template <class Values>
  Tensor hold(const Values& array) {
    arrays.emplace_back(array);
    return tensor_of(array);
  }

  // An operand of the next op that has a row for each of that op's rows.
  template <class Values>
  Tensor operand(const Values& array) {
    capacity = std::min<size_t>(capacity, array.shape(0));
    return hold(array);
  }

  void append(Op op, Rows rows) { segment.append(std::move(op), rows, std::exchange(capacity, INT_MAX)); }

  Segment segment;
  std::vector<nb::ndarray<nb::ro>> arrays;
  int capacity = INT_MAX;
};

void bind_device(nb::module_& module) {
  module.attr("BLOCK") = BLOCK;
  module.def("instruction_sets", instruction_sets);
  nb::class_<ThreadPool>(module, "ThreadPool", nb::is_weak_referenceable())
      .def("__init__",
           [](ThreadPool* self, int threads, std::vector<std::vector<int>> nodes) {
             new (self) ThreadPool(threads, std::move(nodes));
           })
      .def("keep_for_ever", [](nb::handle self) { self.inc_ref(); });
  nb::class_<Device>(module, "Device").def(nb::init<const std::string&, std::shared_ptr<ThreadPool>>());
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::f32)
      .value("float16", Format::f16)
      .value("bfloat16", Format::bf16)
      .value("q8_0", Format::q8_0)
      .value("q4_0", Format::q4_0)
      .value("q4_1", Format::q4_1)
      .value("q5_0", Format::q5_0)
      .value("q5_1", Format::q5_1)
      .value("q4_k", Format::q4_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k)
      .value("iq4_nl", Format::iq4_nl)
      .value("mxfp4", Format::mxfp4);
  module.def("measure_limits", [](const Device& device, size_t memory_bytes) {
    nb::gil_scoped_release released;
    Limits limits = measure_limits(device, memory_bytes);
    return std::tuple(limits.read_bytes, limits.float_ops, limits.int8_ops);
  });
}

void bind_storage(nb::module_& module) {
  nb::class_<InputFile>(module, "InputFile")
      .def(nb::init<std::string>())
      .def(
          "__init__",
          [](InputFile* self, Array<const uint8_t, 2> bytes) {
            new (self) InputFile(bytes.data(), bytes.size());
          },
          nb::arg("bytes").noconvert(), nb::keep_alive<1, 2>());
  nb::class_<Source>(module, "Source")
      .def("__init__", [](Source* self, std::shared_ptr<InputFile> file, uint64_t offset, Format format,
                          int rows, int interleaved_head) {
        new (self) Source{std::move(file), offset, format, rows, interleaved_head};
      });
  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const Device& device, Format format, std::vector<Source> sources, int inputs,
             bool gated, std::optional<Vector> bias) {
            new (self) Matrix(device, format, std::move(sources), inputs, gated, copy_of(bias));
          },
          "device"_a, "format"_a, "sources"_a, "inputs"_a, "gated"_a, "bias"_a.none())
      .def_prop_ro("inputs", &Matrix::inputs)
      .def_prop_ro("outputs", &Matrix::outputs)
      .def_prop_ro("bytes", &Matrix::bytes);
  module.def("load_matrices", [](const Device& device, const std::vector<std::shared_ptr<Matrix>>& matrices) {
    nb::gil_scoped_release released;
    Matrix::load(device, matrices);
  });

  nb::class_<KvCache>(module, "KvCache")
      .def("__init__", [](KvCache* self, int layers, int heads, int head_dim, Format format,
                          int blocks) { new (self) KvCache({layers, heads, head_dim, format}, blocks); })
      .def_static("block_bytes", [](int layers, int heads, int head_dim, Format format) {
        return KvCache::Shape{layers, heads, head_dim, format}.block_bytes();
      });
}

void run_segment(const BoundSegment& self, int tokens, int wanted_count, std::optional<Integers> ids,
                 std::optional<Integers> positions, std::optional<Integers> slots,
                 std::optional<Integers> wanted, std::optional<Array<const int32_t, 2>> block_tables,
                 std::optional<Integers> types, std::optional<Integers> ends,
                 std::optional<Array<double, 1>> seconds) {
  Batch batch{tokens, wanted_count, span_of(ids), span_of(positions), span_of(slots), span_of(wanted)};
  batch.types = span_of(types);
  batch.ends = span_of(ends);
  if (block_tables) {
    batch.block_tables = block_tables->data();
    batch.table_slots = block_tables->shape(0);
    batch.table_width = block_tables->shape(1);
  }
  nb::gil_scoped_release released;
  self.segment.run(batch, seconds ? std::span(seconds->data(), seconds->size()) : std::span<double>());
}

void bind_segment(nb::module_& module) {
  using Self = BoundSegment;
  // Converting an array would bind the op to a copy of it.
  auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  auto of_table = [](Op (*make)(Tensor, Tensor)) {
    return [make](Self& self, Rows rows, Output y, Input table) {
      self.append(make(self.hold(table), self.operand(y)), rows);
    };
  };
  auto of_values = [](Op (*make)(Tensor, Tensor)) {
    return [make](Self& self, Rows rows, Output y, Input x) {
      self.append(make(self.operand(x), self.operand(y)), rows);
    };
  };
  nb::enum_<Rows>(module, "Rows").value("tokens", Rows::tokens).value("wanted", Rows::wanted);
  nb::class_<Self>(module, "Segment")
      .def(nb::init<const Device&>())
      .def("run", run_segment, "tokens"_a, "wanted_count"_a = 0, "ids"_a = nb::none(),
           "positions"_a = nb::none(), "slots"_a = nb::none(), "wanted"_a = nb::none(),
           "block_tables"_a = nb::none(), "types"_a = nb::none(), "ends"_a = nb::none(),
           exact("seconds") = nb::none())
      .def(
          "linear",
          [](Self& self, Rows rows, Output y, Input x, std::optional<Input> residual, nb::handle matrix,
             std::optional<Vector> norm, float epsilon, bool has_gelu, GateNumbers gate) {
            auto matrices = nb::cast<std::vector<std::shared_ptr<Matrix>>>(matrix.attr("parts"));
            Tensor added = residual ? self.operand(*residual) : Tensor();
            self.append(ops::linear(self.operand(x), matrices, {copy_of(norm), epsilon}, added,
                                    self.operand(y), has_gelu, gate_of(gate)),
                        rows);
          },
          "rows"_a, exact("y"), exact("x"), exact("residual") = nb::none(), nb::kw_only(), "matrix"_a,
          "norm"_a = nb::none(), "epsilon"_a = 0.f, "has_gelu"_a = false, "gate"_a = nb::none())
      .def(
          "choose_experts",
          [](Self& self, Rows rows, Output y, Input logits, bool renormalizes) {
            self.append(ops::choose_experts(self.operand(logits), renormalizes, self.operand(y)), rows);
          },
          "rows"_a, exact("y"), exact("logits"), "renormalizes"_a)
      .def(
          "experts",
          [](Self& self, Rows rows, Output y, Input x, Input choices,
             std::vector<std::shared_ptr<Matrix>> gate_up, std::vector<std::shared_ptr<Matrix>> down,
             GateNumbers gate) {
            self.append(ops::experts(self.operand(x), self.operand(choices), gate_up, down, gate_of(gate),
                                     self.operand(y)),
                        rows);
          },
          "rows"_a, exact("y"), exact("x"), exact("choices"), "gate_up"_a, "down"_a, "gate"_a = nb::none())
      .def(
          "scale",
          [](Self& self, Rows rows, Output y, Input x, float factor) {
            self.append(ops::scale(self.operand(x), factor, self.operand(y)), rows);
          },
          "rows"_a, exact("y"), exact("x"), "factor"_a)
      .def(
          "paged_attention",
          [](Self& self, Rows rows, Output y, Input q, Input k, Input v, std::shared_ptr<KvCache> cache,
             int layer, float scale, int window, float cap, std::optional<Vector> sinks, bool sees_ahead) {
            self.append(
                ops::paged_attention(self.operand(q), self.operand(k), self.operand(v), cache, layer, scale,
                                     window, self.operand(y), {cap, copy_of(sinks), sees_ahead}),
                rows);
          },
          "rows"_a, exact("y"), exact("q"), exact("k"), exact("v"), "cache"_a, "layer"_a, "scale"_a,
          "window"_a, "cap"_a = 0.f, "sinks"_a = nb::none(), "sees_ahead"_a = false)
      .def("position_embedding", of_table(ops::position_embedding), "rows"_a, exact("y"), exact("table"))
      .def("type_embedding", of_table(ops::type_embedding), "rows"_a, exact("y"), exact("table"))
      .def("gelu", of_values(ops::gelu), "rows"_a, exact("y"), exact("x"))
      .def("tanh", of_values(ops::tanh), "rows"_a, exact("y"), exact("x"))
      .def(
          "layer_norm",
          [](Self& self, Rows rows, Output y, Input x, Vector weight, Vector bias, float epsilon) {
            self.append(
                ops::layer_norm(self.operand(x), {copy_of(weight), epsilon}, copy_of(bias), self.operand(y)),
                rows);
          },
          "rows"_a, exact("y"), exact("x"), "weight"_a, "bias"_a, "epsilon"_a)
      .def(
          "embedding",
          [](Self& self, Rows rows, Output y, std::shared_ptr<Matrix> table) {
            self.append(ops::embedding(table, self.operand(y)), rows);
          },
          "rows"_a, exact("y"), "table"_a)
      .def(
          "gather",
          [](Self& self, Rows rows, Output y, Input x) {
            self.append(ops::gather(self.hold(x), self.operand(y)), rows);
          },
          "rows"_a, exact("y"), exact("x"))
      .def(
          "add",
          [](Self& self, Rows rows, Output y, Input a, Input b) {
            self.append(ops::add(self.operand(a), self.operand(b), self.operand(y)), rows);
          },
          "rows"_a, exact("y"), exact("a"), exact("b"))
      .def(
          "rms_norm",
          [](Self& self, Rows rows, Output y, Input x, Vector norm, float epsilon) {
            self.append(ops::rms_norm(self.operand(x), {copy_of(norm), epsilon}, self.operand(y)), rows);
          },
          "rows"_a, exact("y"), exact("x"), "norm"_a, "epsilon"_a)
      .def(
          "rotary_angles",
          [](Self& self, Rows rows, Output y, Vector frequencies, float scale) {
            self.append(ops::rotary_angles(copy_of(frequencies), scale, self.operand(y)), rows);
          },
          "rows"_a, exact("y"), "frequencies"_a, "scale"_a)
      .def(
          "rope",
          [](Self& self, Rows rows, Output y, Input x, Input angles, int head_dim) {
            self.append(ops::rope(self.operand(x), self.operand(angles), self.operand(y), head_dim), rows);
          },
          "rows"_a, exact("y"), exact("x"), exact("angles"), "head_dim"_a = 0);
}

void run_sampler(const Sampler& self, Input logits, Integers slots, Integers positions,
                 Array<int32_t, 2> history, Array<int32_t, 1> tokens, Array<float, 1> logprobs,
                 Array<int32_t, 1> ranks, Array<int32_t, 2> top_ids, Array<float, 2> top_logprobs) {
  size_t room =
      std::min({tokens.size(), logprobs.size(), ranks.size(), top_ids.shape(0), top_logprobs.shape(0)});
  require(slots.size() <= room && top_ids.shape(1) == top_logprobs.shape(1),
          "sampler: the outputs are too small");
  require(history.shape(0) == size_t(self.slots()), "sampler: the history has one row for each slot");
  SamplingJob job{tensor_of(logits),     span_of(slots),      span_of(positions),   history.data(),
                  int(history.shape(1)), tokens.data(),       logprobs.data(),      ranks.data(),
                  top_ids.data(),        top_logprobs.data(), int(top_ids.shape(1))};
  nb::gil_scoped_release released;
  self.run(job);
}

void bind_sampler(nb::module_& module) {
  using Settings = SamplingSettings;
  auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  nb::class_<Settings>(module, "SamplingSettings")
      .def(nb::init<double, int, double, double, double, double, double,
                    std::vector<std::pair<int32_t, float>>, uint64_t, uint32_t, int, int,
                    std::vector<int32_t>, int, int>(),
           "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a, "repetition_penalty"_a, "presence_penalty"_a,
           "frequency_penalty"_a, "logit_bias"_a, "seed"_a, "choice"_a, "prompt_length"_a, "min_tokens"_a,
           "stop_tokens"_a, "logprobs"_a, "prompt_logprobs"_a);
  nb::class_<Sampler>(module, "Sampler")
      .def(nb::init<Device, int, int>(), "device"_a, "slots"_a, "vocabulary"_a)
      .def("configure", &Sampler::configure)
      .def("restrict",
           [](Sampler& self, int slot, Integers allowed) { self.restrict(slot, span_of(allowed)); })
      .def("run", run_sampler, "logits"_a, "slots"_a, "positions"_a, exact("history"), exact("tokens"),
           exact("logprobs"), exact("ranks"), exact("top_ids"), exact("top_logprobs"));
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a model left open at exit is no leak worth reporting
  bind_device(module);
  bind_storage(module);
  bind_segment(module);
  bind_sampler(module);
}
