// Where the tensors are among a module's arguments or results, by position as in Python.
#pragma once

#include <torch/types.h>

#include <cstddef>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace fxhooks::detail {

/// One pointer for each position; null where there is no tensor.
using Slots = std::vector<torch::Tensor*>;

template <typename Value>
torch::Tensor* slot(Value&) {
  return nullptr;
}

inline torch::Tensor* slot(torch::Tensor& tensor) { return tensor.defined() ? &tensor : nullptr; }

template <typename Value>
torch::Tensor* slot(std::optional<Value>& value) {
  return value ? slot(*value) : nullptr;
}

template <typename... Values>
Slots slots(Values&... values) {
  return Slots{slot(values)...};
}

struct AnyField {
  template <typename Field>
  operator Field&() const&&;
};

template <typename Struct, typename... Fields>
constexpr std::size_t count_fields() {
  if constexpr (requires { Struct{Fields{}..., AnyField{}}; }) {
    return count_fields<Struct, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

template <typename Struct>
Slots field_slots(Struct& value) {
  constexpr auto count = count_fields<Struct>();
  static_assert(count >= 1 && count <= 6,
                "Backward hooks read structs of up to 6 fields. Return a std::tuple instead.");
  if constexpr (count == 1) {
    auto& [a] = value;
    return slots(a);
  } else if constexpr (count == 2) {
    auto& [a, b] = value;
    return slots(a, b);
  } else if constexpr (count == 3) {
    auto& [a, b, c] = value;
    return slots(a, b, c);
  } else if constexpr (count == 4) {
    auto& [a, b, c, d] = value;
    return slots(a, b, c, d);
  } else if constexpr (count == 5) {
    auto& [a, b, c, d, e] = value;
    return slots(a, b, c, d, e);
  } else {
    auto& [a, b, c, d, e, f] = value;
    return slots(a, b, c, d, e, f);
  }
}

template <typename Value>
Slots slots_of(Value& value) {
  if constexpr (std::is_same_v<Value, torch::Tensor> ||
                std::is_same_v<Value, std::optional<torch::Tensor>>) {
    return slots(value);
  } else if constexpr (std::is_same_v<Value, std::vector<torch::Tensor>>) {
    Slots result;
    for (auto& tensor : value) {
      result.push_back(slot(tensor));
    }
    return result;
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    return std::apply([](auto&... items) { return slots(items...); }, value);
  } else {
    static_assert(std::is_aggregate_v<Value>,
                  "For backward hooks, forward must return a tensor, a tuple or vector of "
                  "tensors, or a struct that has no constructor.");
    return field_slots(value);
  }
}

}  // namespace fxhooks::detail
