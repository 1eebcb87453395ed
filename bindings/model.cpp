// A model's spec from JavaScript, and its blocks' declarations back. model.ts has the types.
#include <c10/util/accumulate.h>

#include "bindings/convert.h"
#include "bindings/exports.h"
#include "native/model/layouts.h"

namespace cohort::bindings {
namespace {

using Mixer = decltype(LayerSpec::mixer);
using FeedForward = decltype(LayerSpec::feedForward);

Mixer readAttention(const Fields& fields) {
  return AttentionSpec{.heads = fields.integer("heads"),
                       .keyHeads = fields.integer("keyHeads"),
                       .headSize = fields.integer("headSize"),
                       .queryKeyNorm = fields.flag("queryKeyNorm"),
                       .qkvBias = fields.flag("qkvBias"),
                       .outputBias = fields.flag("outputBias"),
                       .gated = fields.isSet("gated")};
}

Mixer readDeltaNet(const Fields& fields) {
  const auto size = [&](const char* name) -> int32_t {
    return std::clamp<int64_t>(fields.integer(name), 0, INT32_MAX);
  };
  return DeltaNetSpec{size("keyHeads"), size("valueHeads"), size("keySize"), size("valueSize")};
}

FeedForward readMlp(const Fields& fields) {
  return MlpSpec{.width = fields.integer("width"), .gated = fields.flag("gated"), .bias = fields.flag("bias")};
}

FeedForward readExperts(const Fields& fields) {
  return ExpertsSpec{.experts = fields.integer("experts"),
                     .perToken = fields.integer("perToken"),
                     .width = fields.integer("width"),
                     .renormalizes = fields.flag("renormalizes"),
                     .sharedWidth = fields.integer("sharedWidth")};
}

LayerSpec readLayer(const Napi::Value& value, const char*) {
  const Fields mixer = Fields(value).object("mixer"), feedForward = Fields(value).object("feedForward");
  constexpr std::array kMixers{readAttention, readDeltaNet};
  constexpr std::array kFeedForwards{readMlp, readExperts};
  return {kMixers[mixer.choice<size_t>("kind", namesOf("attention", "deltaNet"))](mixer),
          kFeedForwards[feedForward.choice<size_t>("kind", namesOf("mlp", "experts"))](feedForward)};
}

NormSpec readNorm(const Fields& fields) {
  return {fields.number("epsilon"), fields.flag("layerNorm"), fields.isSet("zeroCentred")};
}

Fields toFields(const Napi::Value& value, const char*) { return Fields(value); }

decltype(ModelSpec::quantized) readQuantized(const Fields& model) {
  decltype(ModelSpec::quantized) quantized;
  if (!model.has("quantized")) return quantized;
  for (const Fields& own : model.list("quantized", toFields)) {
    quantized[{own.integer("bucket"), own.text("slot")}] = {readWeightFormat(own), own.integer("block")};
  }
  return quantized;
}

std::optional<AdapterSpec> readAdapterOf(const Fields& model) {
  if (!model.has("adapter")) return std::nullopt;
  const Fields fields = model.object("adapter");
  AdapterSpec spec{.rank = fields.integer("rank"),
                   .scale = fields.number("scale"),
                   .dropout = fields.number("dropout"),
                   .biases = fields.choice<TrainedBiases>("biases", namesOf("none", "lora_only", "all"))};
  for (const Fields& target : fields.list("targets", toFields)) {
    spec.outputs[target.text("slot")].push_back(readRows(target));
  }
  return spec;
}

TowerSpec readTower(const Fields& fields) {
  return {.width = fields.integer("width"),
          .layers = fields.list("layers", readLayer),
          .norm = readNorm(fields.object("norm")),
          .patch = fields.integer("patch"),
          .patchBias = fields.flag("patchBias"),
          .window = fields.integer("window"),
          .fullLayers = fields.array<int32_t>("fullLayers"),
          .positionSide = fields.integer("positionSide"),
          .deepstackLayers = fields.array<int32_t>("deepstackLayers"),
          .frequencies = fields.array<float>("frequencies"),
          .mean = fields.array<float>("mean"),
          .std = fields.array<float>("std"),
          .axes = fields.array<int32_t>("axes"),
          .placeholders = fields.array<int32_t>("placeholders"),
          .trained = fields.isSet("trained"),
          .adapter = readAdapterOf(fields)};
}

Napi::Array toNumbers(Napi::Env env, const std::vector<int64_t>& values) {
  Napi::Array list = Napi::Array::New(env);
  for (const int64_t value : values) list.Set(list.Length(), static_cast<double>(value));
  return list;
}

double elementsOf(const std::vector<PerToken>& tensors, bool inFloat32) {
  int64_t total = 0;
  for (const auto& [shape, isFloat32] : tensors) total += isFloat32 == inFloat32 ? c10::multiply_integers(shape) : 0;
  return total;
}

Napi::Value describeModel(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  const ModelSpec spec = readModelSpec(Fields(info[0]));
  try {
    return toObjects(env, declarationsOf(spec), [&](Napi::Object bucket, const Declaration& declared) {
      bucket.Set("parameters", toObjects(env, declared.parameters, [&](Napi::Object object, const Parameter& own) {
                   object.Set("slot", own.slot);
                   object.Set("shape", toNumbers(env, own.shape));
                   object.Set("modules", toNumbers(env, own.modules));
                   object.Set("isProjection", own.isProjection());
                   if (own.kind == ParameterKind::ExpertProjections)
                     object.Set("experts", static_cast<double>(own.experts));
                 }));
      bucket.Set("saved", elementsOf(declared.saved, false));
      bucket.Set("savedFloats", elementsOf(declared.saved, true));
      bucket.Set("cached", elementsOf(declared.cached, false));
      bucket.Set("state", elementsOf(declared.state, false));
      bucket.Set("stateFloats", elementsOf(declared.state, true));
      bucket.Set("forwardScratch", static_cast<double>(declared.forwardScratch));
      bucket.Set("backwardScratch", static_cast<double>(declared.backwardScratch));
      bucket.Set("flopsPerKey", static_cast<double>(declared.flopsPerKey));
    });
  } catch (const std::invalid_argument& mistake) {
    throw Napi::RangeError::New(env, mistake.what());
  }
}

}  // namespace

ModelSpec readModelSpec(const Fields& fields) {
  return {.vocabulary = fields.integer("vocabulary"),
          .width = fields.integer("width"),
          .layers = fields.list("layers", readLayer),
          .context = fields.integer("context"),
          .norm = readNorm(fields.object("norm")),
          .tiedHead = fields.flag("tiedHead"),
          .paddingToken = fields.integer("paddingToken"),
          .frequencies = fields.array<float>("frequencies"),
          .rotaryScale = fields.number("rotaryScale"),
          .adapter = readAdapterOf(fields),
          .tower = fields.has("tower") ? std::optional(readTower(fields.object("tower"))) : std::nullopt,
          .valueHead = fields.isSet("valueHead"),
          .quantized = readQuantized(fields)};
}

void exportModel(Napi::Env env, Napi::Object exports) {
  exports.Set("describeModel", Napi::Function::New<describeModel>(env));
}

}  // namespace cohort::bindings
