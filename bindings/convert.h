// Conversions between the JavaScript types in types.ts and the engine's structs.
#pragma once

#include "bindings/fields.h"
#include "native/engine.h"
#include "native/profile.h"

namespace cohort::bindings {

inline Span readRows(const Fields& fields) { return {fields.integer("firstRow"), fields.integer("rows")}; }
ModelSpec readModelSpec(const Fields& fields);
EngineOptions readEngineOptions(const Fields& plan, const Fields& placement);
Part readPart(const Fields& fields);
inline WeightFormat readWeightFormat(const Fields& fields) {
  return fields.choice<WeightFormat>("format", namesOf("plain", "nf4", "fp8"));
}
Region readRegion(const Napi::Value& value, const char* name);
SampleRequest readSampleRequest(const Napi::Value& value, const char* name);
Reply readReply(const Fields& fields);
Batch readBatch(const Fields& fields);
LossTargets readLossTargets(const Fields& fields);
LossSettings readLossSettings(const Fields& fields);
StepSettings readStepSettings(const Fields& fields);

Napi::Value toValue(Napi::Env env, std::monostate);
Napi::Value toValue(Napi::Env env, const std::string& text);
Napi::Value toValue(Napi::Env env, const std::vector<float>& numbers);
Napi::Value toValue(Napi::Env env, const BatchRoutes& routes);
Napi::Value toValue(Napi::Env env, const BatchLoss& loss);
Napi::Value toValue(Napi::Env env, const EngineLimits& limits);
Napi::Value toValue(Napi::Env env, const HeldBytes& held);
Napi::Value toValue(Napi::Env env, const std::vector<Completion>& completions);
Napi::Value toValue(Napi::Env env, const std::vector<TimedPhase>& phases);
Napi::Value toValue(Napi::Env env, const BatchScores& scores);
Napi::Value toValue(Napi::Env env, const StepResult& result);
/// Gives a RangeError for an invalid argument, and an Error otherwise.
Napi::Value toValue(Napi::Env env, std::exception_ptr error);

}  // namespace cohort::bindings
