// The module tailrace.ops.cpu._native. The GIL is released for all work.
#include <algorithm>

#include "bindings/arrays.h"
#include "ops/sampler.h"
#include "runtime/adapter.h"
#include "runtime/blocks.h"
#include "runtime/limits.h"

using namespace nb::literals;
using namespace tailrace;

namespace {

void bind_device(nb::module_& module) {
  module.attr("BLOCK") = BLOCK;
  module.def("instruction_sets", instruction_sets);
  nb::class_<ThreadPool>(module, "ThreadPool", nb::is_weak_referenceable())
      .def("__init__",
           [](ThreadPool* self, int threads, std::vector<std::vector<int>> nodes) {
             new (self) ThreadPool(threads, std::move(nodes));
           })
      .def("keep_for_ever", [](nb::handle self) { self.inc_ref(); });
  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, std::shared_ptr<ThreadPool>>())
      .def_prop_ro("has_int16", [](const Device& self) { return bool(self.kernels->attention_int16.store); });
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
      .value("mxfp4", Format::mxfp4)
      .value("iq4_xs", Format::iq4_xs)
      .value("q2_k", Format::q2_k)
      .value("q3_k", Format::q3_k)
      .value("iq1_s", Format::iq1_s)
      .value("iq1_m", Format::iq1_m)
      .value("iq2_xxs", Format::iq2_xxs)
      .value("iq2_xs", Format::iq2_xs)
      .value("iq2_s", Format::iq2_s)
      .value("iq3_xxs", Format::iq3_xxs)
      .value("iq3_s", Format::iq3_s)
      .value("tq1_0", Format::tq1_0)
      .value("tq2_0", Format::tq2_0)
      .value("q1_0", Format::q1_0)
      .value("q2_0", Format::q2_0)
      .value("nvfp4", Format::nvfp4)
      .value("fp8", Format::fp8)
      .value("block_fp8", Format::block_fp8)
      .value("mixed", Format::mixed)
      .value("int16", Format::i16)
      .value("int12", Format::i12);
  module.def("set_codebook", [](Format format, Array<const uint8_t, 2> ranks) {
    set_codebook(format, {ranks.data(), ranks.size()});
  });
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
      .def("prefer_int16", &Matrix::prefer_int16)
      .def("keep_format", &Matrix::keep_format)
      .def_prop_ro("is_int16", &Matrix::is_int16)
      .def_prop_ro("rounds_scales", [](const Matrix& self) { return bool(self.kernels().with_exact_scales); })
      .def_prop_ro("largest_code", [](const Matrix& self) { return self.kernels().largest_code; })
      .def_prop_ro("inputs", &Matrix::inputs)
      .def_prop_ro("outputs", &Matrix::outputs)
      .def_prop_ro("bytes", &Matrix::bytes);
  module.def("load_matrices", [](const Device& device, const std::vector<std::shared_ptr<Matrix>>& matrices) {
    nb::gil_scoped_release released;
    Matrix::load(device, matrices);
  });
  nb::class_<Adapter>(module, "Adapter", nb::is_weak_referenceable())
      .def(nb::init<>())
      .def("add", [](Adapter& self, const Matrix& base, std::shared_ptr<Matrix> down,
                     const std::vector<std::tuple<int, int, Array<const float, 2>>>& up) {
        std::vector<UpBlock> blocks;
        for (const auto& [row, rank, weights] : up) blocks.push_back({row, rank, tensor_of(weights)});
        nb::gil_scoped_release released;
        self.add(base, down, blocks);
      });

  nb::class_<KvCache>(module, "KvCache")
      .def("__init__", [](KvCache* self, int layers, int heads, int head_dim, Format format,
                          int blocks) { new (self) KvCache({layers, heads, head_dim, format}, blocks); })
      .def(
          "memory",
          [](const KvCache& self) {
            return nb::ndarray<nb::numpy, uint8_t>(self.block(0),
                                                   {size_t(self.blocks), self.shape.block_bytes()});
          },
          nb::rv_policy::reference_internal)
      .def_static("block_bytes", [](int layers, int heads, int head_dim, Format format) {
        return KvCache::Shape{layers, heads, head_dim, format}.block_bytes();
      });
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
      .def("restrict", [](Sampler& self, int slot, Integers allowed,
                          int first) { self.restrict(slot, span_of(allowed), first); })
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
