// Reading JavaScript objects and typed arrays. A wrong type becomes an error that names the field, never a crash.
#pragma once

#include <napi.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace cohort::bindings {

template <typename... Names>
constexpr std::array<std::string_view, sizeof...(Names)> namesOf(Names... names) {
  return {names...};
}

class Fields {
 public:
  explicit Fields(const Napi::Value& value)
      : object_(expect(value, value.IsObject(), "argument", "an object").ToObject()) {}

  bool has(const char* name) const { return !object_.Get(name).IsUndefined(); }
  /// False if the field is undefined.
  bool isSet(const char* name) const { return has(name) && flag(name); }
  Fields object(const char* name) const { return Fields(object_.Get(name)); }

  double number(const char* name) const {
    const Napi::Value value = object_.Get(name);
    return expect(value, value.IsNumber(), name, "a number").As<Napi::Number>().DoubleValue();
  }

  int64_t integer(const char* name) const { return toInteger(object_.Get(name), name); }

  bool flag(const char* name) const {
    const Napi::Value value = object_.Get(name);
    return expect(value, value.IsBoolean(), name, "true or false").As<Napi::Boolean>().Value();
  }

  std::string text(const char* name) const { return toText(object_.Get(name), name); }

  /// The enumerator whose index in `names` matches the field's string.
  template <typename Enum>
  Enum choice(const char* name, std::span<const std::string_view> names) const {
    const auto found = std::ranges::find(names, text(name));
    expect(object_, found != names.end(), name, "one of its known values");
    return static_cast<Enum>(found - names.begin());
  }

  /// A copy of a typed array; empty if the field is undefined.
  template <typename T>
  std::vector<T> array(const char* name) const {
    return toArray<T>(object_.Get(name), name);
  }

  template <typename T>
  static std::vector<T> toArray(const Napi::Value& value, const char* name) {
    if (value.IsUndefined()) return {};
    constexpr napi_typedarray_type kType = std::is_same_v<T, float>     ? napi_float32_array
                                           : std::is_same_v<T, int32_t> ? napi_int32_array
                                                                        : napi_uint8_array;
    expect(value, value.IsTypedArray() && value.As<Napi::TypedArray>().TypedArrayType() == kType, name,
           "a typed array of the right kind");
    const auto typed = value.As<Napi::TypedArrayOf<T>>();
    return {typed.Data(), typed.Data() + typed.ElementLength()};
  }

  /// A plain array, each element read by `read(value, name)`.
  template <typename Read>
  auto list(const char* name, Read read) const {
    const Napi::Value value = object_.Get(name);
    const auto items = expect(value, value.IsArray(), name, "an array").As<Napi::Array>();
    std::vector<decltype(read(value, name))> result;
    for (uint32_t i = 0; i < items.Length(); ++i) result.push_back(read(items.Get(i), name));
    return result;
  }

  static int64_t toInteger(const Napi::Value& value, const char* name) {
    const double number = value.IsNumber() ? value.As<Napi::Number>().DoubleValue() : NAN;
    expect(value, std::trunc(number) == number && std::abs(number) <= 0x1p53, name, "an integer");
    return static_cast<int64_t>(number);
  }

  static std::string toText(const Napi::Value& value, const char* name) {
    return expect(value, value.IsString(), name, "a string").As<Napi::String>().Utf8Value();
  }

 private:
  static Napi::Value expect(const Napi::Value& value, bool isRight, const char* name, const char* kind) {
    if (!isRight) throw Napi::TypeError::New(value.Env(), std::string(name) + " must be " + kind);
    return value;
  }

  Napi::Object object_;
};

template <typename T>
Napi::TypedArrayOf<T> toTypedArray(Napi::Env env, const std::vector<T>& values) {
  auto array = Napi::TypedArrayOf<T>::New(env, values.size());
  std::ranges::copy(values, array.Data());
  return array;
}

template <typename Item, typename Fill>
Napi::Array toObjects(Napi::Env env, const std::vector<Item>& items, Fill fill) {
  Napi::Array list = Napi::Array::New(env);
  for (const Item& item : items) {
    Napi::Object object = Napi::Object::New(env);
    fill(object, item);
    list.Set(list.Length(), object);
  }
  return list;
}

}  // namespace cohort::bindings
