#include "bindings/convert.h"

namespace cohort::bindings {
namespace {

BySign readBySign(const Fields& fields) { return {fields.number("positive"), fields.number("negative")}; }

Picture readPicture(const Napi::Value& value, const char*) {
  const Fields fields(value);
  return {fields.text("key"), fields.integer("frames"), fields.integer("height"), fields.integer("width"),
          fields.array<uint8_t>("pixels")};
}

std::shared_ptr<const Visuals> readVisuals(const Napi::Value& value, const char*) {
  if (value.IsUndefined()) return nullptr;
  const Fields fields(value);
  return std::make_shared<const Visuals>(Visuals{fields.list("pictures", readPicture), fields.array<int32_t>("places"),
                                                 fields.array<int32_t>("positions")});
}

Stored readStored(const Fields& fields) {
  constexpr std::array kTypes{at::kFloat, at::kBFloat16, at::kHalf, at::kByte};
  return {kTypes[fields.choice<size_t>("dtype", namesOf("F32", "BF16", "F16", "U8"))], fields.text("file"),
          fields.integer("offset")};
}

StoredQuantization readStoredQuantization(const Fields& fields) {
  StoredQuantization stored{readWeightFormat(fields),
                            readStored(fields.object("scales")),
                            fields.integer("blockRows"),
                            fields.integer("blockColumns"),
                            {}};
  if (!fields.has("nested")) return stored;
  const Fields nested = fields.object("nested");
  stored.nested = {readStored(nested.object("levels")), readStored(nested.object("scales")), nested.integer("block"),
                   static_cast<float>(nested.number("offset"))};
  return stored;
}

std::vector<RouteBytes> readRoutes(const Fields& fields, const char* name) {
  return fields.has(name) ? fields.list(name, Fields::toArray<uint8_t>) : std::vector<RouteBytes>();
}

Napi::Array toTypedArrays(Napi::Env env, const std::vector<RouteBytes>& arrays) {
  Napi::Array list = Napi::Array::New(env);
  for (const RouteBytes& array : arrays) list.Set(list.Length(), toTypedArray(env, array));
  return list;
}

}  // namespace

EngineOptions readEngineOptions(const Fields& plan, const Fields& placement) {
  constexpr std::array kTypes{at::kFloat, at::kBFloat16};
  EngineOptions options;
  options.placement.dtype = kTypes[placement.choice<size_t>("dtype", namesOf("float32", "bfloat16"))];
  options.placement.float32Head = placement.flag("float32Head");
  options.placement.zeroStage = plan.integer("zeroStage");
  options.placement.offload = placement.flag("offload");
  options.sampler = {plan.integer("decodeRows"), plan.integer("cacheTokens"),
                     plan.has("prefillTokens") ? plan.integer("prefillTokens") : options.sampler.prefillTokens,
                     plan.integer("keptTokens")};
  options.microBatch = {plan.integer("passTokens"), plan.integer("headSlice"), plan.flag("recompute")};
  options.microBatch.hostBytes = placement.integer("hostBytes");
  const char* noDedup = std::getenv("COHORT_NO_DEDUP");
  options.microBatch.mergesRows = !noDedup || std::string_view(noDedup) != "1";
  options.trains = placement.flag("trains");
  options.gatherForSampling = plan.flag("gatherForSampling");
  options.accumulates = plan.isSet("accumulates");
  options.keepsGradients = plan.isSet("keepsGradients");
  options.pictureTokens = plan.has("pictureTokens") ? plan.integer("pictureTokens") : 0;
  options.allocatorBytes = plan.has("allocatorBytes") ? plan.integer("allocatorBytes") : 0;
  return options;
}

Part readPart(const Fields& fields) {
  return fields.choice<Part>(
      "part", namesOf("weights", "reference", "gradients", "firstMoments", "secondMoments", "base", "merged"));
}

Region readRegion(const Napi::Value& value, const char*) {
  const Fields fields(value);
  MatrixSource source{readStored(fields), fields.flag("transposed")};
  if (fields.has("quantization")) source.quantization = readStoredQuantization(fields.object("quantization"));
  source.quantizes = fields.isSet("quantizes"), source.quantizesScales = fields.isSet("quantizesScales");
  return {source,
          fields.integer("bucket"),
          fields.text("slot"),
          readRows(fields),
          fields.has("matrices") ? fields.integer("matrices") : 1,
          fields.has("columns") ? fields.integer("columns") : 0};
}

SampleRequest readSampleRequest(const Napi::Value& value, const char*) {
  const Fields fields(value);
  const auto single = [&](const char* name) { return static_cast<float>(fields.number(name)); };
  return {.id = fields.integer("id"),
          .prompt = fields.array<int32_t>("prompt"),
          .members = {fields.integer("firstMember"), fields.integer("members")},
          .key = fields.list("key", Fields::toInteger),
          .maxTokens = fields.integer("maxTokens"),
          .filters = {single("temperature"), fields.integer("topK"), single("topP"), single("minP"),
                      single("repetitionPenalty")},
          .stopTokens = fields.array<int32_t>("stopTokens"),
          .stopStrings = fields.list("stopStrings", Fields::toText),
          .keepsActivations = fields.flag("keepsActivations"),
          .turnTokens = fields.integer("turnTokens"),
          .visuals = readVisuals(value.As<Napi::Object>().Get("visuals"), "visuals"),
          .streams = fields.flag("streams"),
          .sharesCache = fields.flag("sharesCache"),
          .recordsRoutes = fields.isSet("recordsRoutes")};
}

Reply readReply(const Fields& fields) {
  return {fields.integer("request"), fields.integer("member"), fields.array<int32_t>("tokens")};
}

Batch readBatch(const Fields& fields) {
  return {.promptTokens = fields.array<int32_t>("promptTokens"),
          .promptOffsets = fields.array<int32_t>("promptOffsets"),
          .tokens = fields.array<int32_t>("tokens"),
          .offsets = fields.array<int32_t>("offsets"),
          .promptOfRow = fields.array<int32_t>("promptOfRow"),
          .mask = fields.array<uint8_t>("mask"),
          .visuals = fields.has("visuals") ? fields.list("visuals", readVisuals) : decltype(Batch::visuals)(),
          .promptRoutes = readRoutes(fields, "promptRoutes"),
          .routes = readRoutes(fields, "routes")};
}

LossTargets readLossTargets(const Fields& fields) {
  return {.advantages = fields.array<float>("advantages"),
          .weights = fields.array<float>("weights"),
          .old = fields.array<float>("old"),
          .reference = fields.array<float>("reference"),
          .sampler = fields.array<float>("sampler"),
          .surrogateScales = fields.array<float>("surrogateScales"),
          .entropyWeights = fields.array<float>("entropyWeights"),
          .dropoutSeed = static_cast<uint64_t>(fields.integer("dropoutSeed")),
          .tokenAdvantages = fields.array<float>("tokenAdvantages"),
          .oldValues = fields.array<float>("oldValues"),
          .valueTargets = fields.array<float>("valueTargets"),
          .balancing = fields.array<float>("balancing")};
}

LossSettings readLossSettings(const Fields& fields) {
  return {.surrogate = fields.choice<Surrogate>("surrogate", namesOf("clipped", "cispo", "sapo", "vespo")),
          .ratioLevel = fields.choice<RatioLevel>("ratioLevel", namesOf("token", "rowMean", "rowSum")),
          .epsilonLow = fields.number("epsilonLow"),
          .epsilonHigh = fields.number("epsilonHigh"),
          .delta = fields.number("delta"),
          .sapoTemperature = readBySign(fields.object("sapoTemperature")),
          .vespoPower = readBySign(fields.object("vespoPower")),
          .vespoDecay = readBySign(fields.object("vespoDecay")),
          .beta = fields.number("beta"),
          .klBiasCorrection = fields.flag("klBiasCorrection"),
          .offPolicyThreshold = fields.number("offPolicyThreshold"),
          .correction = fields.choice<Correction>(
              "correction", namesOf("none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask")),
          .correctionMin = fields.number("correctionMin"),
          .correctionMax = fields.number("correctionMax"),
          .tokenWeightSpan = fields.number("tokenWeightSpan"),
          .valueWeight = fields.number("valueWeight"),
          .valueClip = fields.number("valueClip")};
}

StepSettings readStepSettings(const Fields& fields) {
  return {.update = {.learningRate = fields.number("learningRate"),
                     .beta1 = fields.number("beta1"),
                     .beta2 = fields.number("beta2"),
                     .epsilon = fields.number("epsilon"),
                     .weightDecay = fields.number("weightDecay"),
                     .step = fields.integer("step")},
          .maxGradientNorm = fields.number("maxGradNorm")};
}

Napi::Value toValue(Napi::Env env, std::monostate) { return env.Undefined(); }

Napi::Value toValue(Napi::Env env, const std::string& text) { return Napi::String::New(env, text); }

Napi::Value toValue(Napi::Env env, const std::vector<float>& numbers) { return toTypedArray(env, numbers); }

Napi::Value toValue(Napi::Env env, const BatchRoutes& routes) {
  Napi::Object object = Napi::Object::New(env);
  object.Set("promptRoutes", toTypedArrays(env, routes.ofPrompts));
  object.Set("routes", toTypedArrays(env, routes.ofRows));
  return object;
}

Napi::Value toValue(Napi::Env env, const BatchLoss& loss) {
  Napi::Object object = Napi::Object::New(env);
  object.Set("statistics", toTypedArray(env, loss.statistics));
  object.Set("logprobs", toTypedArray(env, loss.logprobs));
  object.Set("values", toTypedArray(env, loss.values));
  object.Set("tokens", static_cast<double>(loss.tokens));
  object.Set("reusedTokens", static_cast<double>(loss.reusedTokens));
  return object;
}

Napi::Value toValue(Napi::Env env, const EngineLimits& limits) {
  Napi::Object object = Napi::Object::New(env);
  object.Set("passTokens", static_cast<double>(limits.microBatch.tokens));
  object.Set("headSlice", static_cast<double>(limits.microBatch.headSlice));
  object.Set("recompute", limits.microBatch.recompute);
  object.Set("decodeRows", static_cast<double>(limits.sampler.rows));
  object.Set("cacheTokens", static_cast<double>(limits.sampler.cacheTokens));
  object.Set("prefillTokens", static_cast<double>(limits.sampler.prefillTokens));
  object.Set("keptTokens", static_cast<double>(limits.microBatch.hasShrunk ? 0 : limits.sampler.keptTokens));
  object.Set("gatherForSampling", limits.gatherForSampling);
  return object;
}

Napi::Value toValue(Napi::Env env, const HeldBytes& held) {
  Napi::Object object = Napi::Object::New(env);
  object.Set("weights", static_cast<double>(held.weights));
  object.Set("masters", static_cast<double>(held.masters));
  object.Set("gradients", static_cast<double>(held.gradients));
  object.Set("moments", static_cast<double>(held.moments));
  object.Set("reference", static_cast<double>(held.reference));
  object.Set("base", static_cast<double>(held.base));
  return object;
}

Napi::Value toValue(Napi::Env env, const std::vector<Completion>& completions) {
  return toObjects(env, completions, [&](Napi::Object object, const Completion& completion) {
    object.Set("request", static_cast<double>(completion.request));
    object.Set("member", static_cast<double>(completion.member));
    object.Set("tokens", toTypedArray(env, completion.tokens));
    object.Set("logprobs", toTypedArray(env, completion.logprobs));
    object.Set("entropies", toTypedArray(env, completion.entropies));
    if (!completion.values.empty()) object.Set("values", toTypedArray(env, completion.values));
    object.Set("stopped", completion.stopped);
    object.Set("isPartial", completion.isPartial);
    if (!completion.routes.empty()) object.Set("routes", toTypedArray(env, completion.routes));
    if (!completion.promptRoutes.empty()) object.Set("promptRoutes", toTypedArray(env, completion.promptRoutes));
  });
}

Napi::Value toValue(Napi::Env env, const std::vector<TimedPhase>& phases) {
  return toObjects(env, phases, [](Napi::Object object, const TimedPhase& phase) {
    object.Set("name", phase.name);
    object.Set("start", phase.start);
    object.Set("end", phase.end);
    object.Set("own", phase.own);
  });
}

Napi::Value toValue(Napi::Env env, const BatchScores& scores) {
  Napi::Object object = Napi::Object::New(env);
  object.Set("logprobs", toTypedArray(env, scores.logprobs));
  object.Set("entropies", toTypedArray(env, scores.entropies));
  if (!scores.values.empty()) object.Set("values", toTypedArray(env, scores.values));
  return object;
}

Napi::Value toValue(Napi::Env env, const StepResult& result) {
  Napi::Object object = Napi::Object::New(env);
  object.Set("gradNorm", result.gradientNorm);
  object.Set("applied", result.applied);
  return object;
}

/// Replaces libtorch's long CUDA OOM message, which is mostly about PyTorch's settings.
static std::string messageOf(const c10::Error& failure) {
  const std::string message = failure.what_without_backtrace();
  if (!isOutOfMemory(failure) || message.starts_with("out of memory")) return message;
  const std::string_view first(message.data(), std::min({message.find(". GPU "), message.find('\n'), message.size()}));
  return c10::str("out of memory on the GPU (", first,
                  "). Another program may have taken some: see nvidia-smi. Start again, to plan for what is free now, "
                  "or give a lower --memory-limit");
}

Napi::Value toValue(Napi::Env env, std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::invalid_argument& mistake) {
    return Napi::RangeError::New(env, mistake.what()).Value();
  } catch (const c10::Error& failure) {
    return Napi::Error::New(env, messageOf(failure)).Value();
  } catch (const std::exception& failure) {
    return Napi::Error::New(env, failure.what()).Value();
  } catch (...) {
    return Napi::Error::New(env, "the engine failed").Value();
  }
}

}  // namespace cohort::bindings
