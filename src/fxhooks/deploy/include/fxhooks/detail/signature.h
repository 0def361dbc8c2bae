// What a module's forward takes and returns, and how hooks see it.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/any_value.h>

#include <concepts>
#include <cstddef>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace fxhooks::detail {

/// `LinearImpl`, given either `Linear` or `LinearImpl`.
template <typename Module>
struct Contained {
  using type = Module;
};

template <typename Module>
  requires torch::detail::is_module_holder<Module>::value
struct Contained<Module> {
  using type = typename Module::ContainedType;
};

template <typename Class, typename Result, typename... Args>
auto signature_of(Result (Class::*)(Args...)) -> Result (*)(Args...);

template <typename Class, typename Result, typename... Args>
auto signature_of(Result (Class::*)(Args...) const) -> Result (*)(Args...);

template <typename Impl>
concept HasOneForward = requires { signature_of(&Impl::forward); };

template <typename Impl>
auto deduce_signature() {
  if constexpr (HasOneForward<Impl>) {
    return decltype(signature_of(&Impl::forward)){};
  } else {
    static_assert(
        requires(Impl& module, torch::Tensor x) { module.forward(x); },
        "This module has no single public forward, and none that takes one tensor. "
        "Name the one to hook: Hooked<Module, Result(Arguments...)>.");
    using Result = decltype(std::declval<Impl&>().forward(std::declval<torch::Tensor>()));
    return static_cast<Result (*)(torch::Tensor)>(nullptr);
  }
}

template <typename Module>
using SignatureOf =
    std::remove_pointer_t<decltype(deduce_signature<typename Contained<Module>::type>())>;

/// The fewest arguments that `forward` can be called with.
template <typename Impl, typename Parameters, std::size_t Count = 0>
constexpr std::size_t required_arguments() {
  constexpr auto total = std::tuple_size_v<Parameters>;
  // Among overloads, a shorter call could reach another function.
  if constexpr (Count == total || !HasOneForward<Impl>) {
    return total;
  } else {
    constexpr bool enough = []<std::size_t... I>(std::index_sequence<I...>) {
      return requires(Impl& module) {
        module.forward(std::declval<std::tuple_element_t<I, Parameters>>()...);
      };
    }(std::make_index_sequence<Count>{});
    return enough ? Count : required_arguments<Impl, Parameters, Count + 1>();
  }
}

/// Reaches the protected functions that libtorch's FORWARD_HAS_DEFAULT_ARGS overrides.
template <typename Impl>
struct DeclaredDefaults : Impl {
  template <typename Self = DeclaredDefaults>
  static constexpr bool exist() {
    return !requires {
      { &Self::_forward_has_default_args } -> std::same_as<bool (torch::nn::Module::*)()>;
    };
  }

  /// One value for each parameter; the first `given` are placeholders.
  static std::vector<torch::nn::AnyValue> after(std::size_t given, torch::nn::Module& module) {
    std::vector<torch::nn::AnyValue> placeholders(given, torch::nn::AnyValue(0));
    return (module.*&DeclaredDefaults::_forward_populate_default_args)(std::move(placeholders));
  }
};

/// An argument as hooks see it: a value that they can replace, unless a copy would change what
/// `forward` does.
template <typename Arg, typename Value = std::remove_cvref_t<Arg>>
using Stored =
    std::conditional_t<std::is_lvalue_reference_v<Arg> &&
                           (!std::is_const_v<std::remove_reference_t<Arg>> ||
                            !std::is_copy_constructible_v<Value> || std::is_polymorphic_v<Value>),
                       Arg, Value>;

/// Hands a stored argument to `forward`, and where possible keeps it for the forward hooks.
template <typename Arg, typename Value>
decltype(auto) pass(Value& value) {
  if constexpr (std::is_lvalue_reference_v<Arg>) {
    return static_cast<Arg>(value);
  } else if constexpr (std::is_copy_constructible_v<Value>) {
    return Value(value);
  } else {
    return std::move(value);
  }
}

/// An argument that the caller may leave out, when its default is known only to the compiler.
template <typename Value>
using Omissible = std::optional<std::conditional_t<
    std::is_reference_v<Value>, std::reference_wrapper<std::remove_reference_t<Value>>, Value>>;

}  // namespace fxhooks::detail
