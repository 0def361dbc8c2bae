// The module that a Hooked holds: the user's class, with hooks round its forward.
#pragma once

#include <fxhooks/detail/backward.h>
#include <fxhooks/detail/clone_relay.h>
#include <fxhooks/detail/hook_table.h>
#include <fxhooks/detail/signature.h>

#include <atomic>
#include <memory>
#include <variant>

namespace fxhooks::detail {

template <typename Self, typename Result, typename Parameters, typename Indices>
struct ForwardOverload;

template <typename Self, typename Result, typename Parameters, std::size_t... I>
struct ForwardOverload<Self, Result, Parameters, std::index_sequence<I...>> {
  Result forward(std::tuple_element_t<I, Parameters>... given) {
    return static_cast<Self&>(*this).call_with_hooks(
        std::forward<std::tuple_element_t<I, Parameters>>(given)...);
  }
};

/// One `forward` for each number of arguments. Unlike a template, they accept `{}` and convert
/// arguments as the original does.
template <typename Self, typename Result, typename Parameters, std::size_t Count>
struct ForwardOverloads
    : ForwardOverload<Self, Result, Parameters, std::make_index_sequence<Count>>,
      ForwardOverloads<Self, Result, Parameters, Count + 1> {
  using ForwardOverload<Self, Result, Parameters, std::make_index_sequence<Count>>::forward;
  using ForwardOverloads<Self, Result, Parameters, Count + 1>::forward;
};

template <typename Self, typename Result, typename... Args, std::size_t Count>
  requires(Count == sizeof...(Args))
struct ForwardOverloads<Self, Result, std::tuple<Args...>, Count>
    : ForwardOverload<Self, Result, std::tuple<Args...>, std::make_index_sequence<Count>> {};

template <typename Impl, typename Signature>
class HookedModule;

template <typename Impl, typename Returned, typename... Args>
class HookedModule<Impl, Returned(Args...)>
    : public Impl,
      public ForwardOverloads<HookedModule<Impl, Returned(Args...)>, std::remove_cvref_t<Returned>,
                              std::tuple<Args...>,
                              required_arguments<Impl, std::tuple<Args...>>()> {
  using Result = std::remove_cvref_t<Returned>;
  using Parameters = std::tuple<Args...>;
  static constexpr std::size_t kTotal = sizeof...(Args);
  static constexpr std::size_t kRequired = required_arguments<Impl, Parameters>();
  /// Arguments from here on may have no value that hooks could be shown.
  static constexpr std::size_t kKnown = DeclaredDefaults<Impl>::exist() ? kTotal : kRequired;

  template <std::size_t I>
  using Parameter = std::tuple_element_t<I, Parameters>;
  template <std::size_t I>
  using Input =
      std::conditional_t<(I < kKnown), Stored<Parameter<I>>, Omissible<Stored<Parameter<I>>>>;
  template <std::size_t... I>
  static auto inputs_type(std::index_sequence<I...>) -> std::tuple<Input<I>...>;

 public:
  using Inputs = decltype(inputs_type(std::index_sequence_for<Args...>{}));
  using Output = std::conditional_t<std::is_void_v<Result>, std::monostate, Result>;

  using Impl::Impl;
  using ForwardOverloads<HookedModule, Result, Parameters, kRequired>::forward;

  HookedModule() = default;
  explicit HookedModule(const Impl& module) : Impl(module) {}
  HookedModule(const HookedModule& other)
      : Impl(static_cast<const Impl&>(other)), hooks_(other.hooks_) {}
  HookedModule& operator=(const HookedModule&) = default;

  /// `hook(module, Inputs& inputs)` runs before `forward`.
  template <typename Hook>
  RemovableHandle register_forward_pre_hook(Hook hook, bool prepend = false) {
    return hooks_.before.add(std::move(hook), prepend);
  }

  /// `hook(module, const Inputs& inputs, Output& output)` runs after `forward`.
  template <typename Hook>
  RemovableHandle register_forward_hook(Hook hook, bool prepend = false) {
    return hooks_.after.add(std::move(hook), prepend);
  }

  /// `hook(module, std::vector<Tensor>& grad_input, const std::vector<Tensor>& grad_output)`
  /// runs once the gradients of the inputs are known.
  template <typename Hook>
  RemovableHandle register_full_backward_hook(Hook hook, bool prepend = false) {
    static_assert(!(std::is_same_v<Args, torch::Tensor&> || ...),
                  "A backward hook would rebind the caller's variable. Make forward take its "
                  "tensors by value or by const reference.");
    hooks_.output_slots = &slots_of<Output>;
    return hooks_.backward.add(std::move(hook), prepend);
  }

 protected:
  void become_clone_of(const HookedModule& original, std::shared_ptr<Impl> plain) {
    hooks_ = original.hooks_;
    plain_clone_ = std::move(plain);
    relay_.sign_as_clone();
  }

  template <typename... Given>
  Result call_with_hooks(Given&&... given) {
    if (hooks_.before.empty() && hooks_.after.empty() && hooks_.backward.empty()) {
      return plain_forward(std::forward<Given>(given)...);
    }
    auto inputs = collect_inputs(std::forward_as_tuple(std::forward<Given>(given)...),
                                 std::index_sequence_for<Args...>{});
    const auto backward = start_backward();
    hooks_.before.run(*this, inputs);
    if (backward) {
      backward->watch_inputs(slots_of(inputs));
    }
    Output output = forward_inputs(inputs, std::make_index_sequence<kKnown>{});
    hooks_.after.run(*this, inputs, output);
    if (backward) {
      backward->watch_outputs(hooks_.output_slots.load()(output));
    }
    if constexpr (!std::is_void_v<Result>) {
      return output;
    }
  }

 private:
  template <typename, typename, typename, typename>
  friend struct ForwardOverload;

  struct Hooks {
    Hooks() = default;
    Hooks(const Hooks& other) { inherit(other); }

    Hooks& operator=(const Hooks& other) {
      output_slots = other.output_slots.load();
      before = other.before;
      after = other.after;
      backward = other.backward;
      return *this;
    }

    void inherit(const Hooks& other) {
      if (const auto slots = other.output_slots.load()) {
        output_slots = slots;
      }
      before.inherit(other.before);
      after.inherit(other.after);
      backward.inherit(other.backward);
    }

    HookTable<HookedModule&, Inputs&> before;
    HookTable<HookedModule&, const Inputs&, Output&> after;
    HookTable<HookedModule&, Gradients&, const Gradients&> backward;
    // Set with the first backward hook, so that other hooks work with any type of result.
    std::atomic<Slots (*)(Output&)> output_slots = nullptr;
  };

  template <typename... Given>
  Result plain_forward(Given&&... given) {
    using Natural = decltype(Impl::forward(std::forward<Given>(given)...));
    if constexpr (std::is_convertible_v<Natural, Result>) {
      return Impl::forward(std::forward<Given>(given)...);
    } else {  // Sequential takes the type of its result as a template argument.
      return Impl::template forward<Result>(std::forward<Given>(given)...);
    }
  }

  template <typename Given, std::size_t... I>
  Inputs collect_inputs([[maybe_unused]] Given given, std::index_sequence<I...>) {
    std::vector<torch::nn::AnyValue> defaults;
    if constexpr (std::tuple_size_v<Given> < kKnown) {
      defaults = DeclaredDefaults<torch::nn::Module>::after(std::tuple_size_v<Given>, *this);
      TORCH_CHECK(defaults.size() == kTotal, "The FORWARD_HAS_DEFAULT_ARGS of ",
                  torch::nn::Module::name(),
                  " does not list the default arguments of its forward.");
    }
    return Inputs(collect_input<I>(given, defaults)...);
  }

  template <std::size_t I, typename Given>
  static Input<I> collect_input(Given& given, std::vector<torch::nn::AnyValue>& defaults) {
    if constexpr (I < std::tuple_size_v<Given>) {
      return static_cast<Input<I>>(std::get<I>(std::move(given)));
    } else if constexpr (I < kKnown) {
      static_assert(!std::is_reference_v<Input<I>>, "Pass this argument: its default is not kept.");
      return defaults[I].template get<Input<I>>();
    } else {
      return std::nullopt;
    }
  }

  /// Calls forward with the inputs `I...`, and with those after them that have a value.
  template <std::size_t... I>
  Output forward_inputs(Inputs& inputs, std::index_sequence<I...>) {
    constexpr auto count = sizeof...(I);
    if constexpr (count < kTotal) {
      if (std::get<count>(inputs).has_value()) {
        return forward_inputs(inputs, std::make_index_sequence<count + 1>{});
      }
      TORCH_CHECK(!any_given_from<count>(inputs), "A pre-hook of ", torch::nn::Module::name(),
                  " left argument ", count, " without a value, but not a later one. Set both.");
    }
    if constexpr (std::is_void_v<Result>) {
      plain_forward(input_as_argument<I>(inputs)...);
      return {};
    } else {
      return plain_forward(input_as_argument<I>(inputs)...);
    }
  }

  template <std::size_t I>
  static bool any_given_from(const Inputs& inputs) {
    if constexpr (I == kTotal) {
      return false;
    } else {
      return std::get<I>(inputs).has_value() || any_given_from<I + 1>(inputs);
    }
  }

  template <std::size_t I>
  static decltype(auto) input_as_argument(Inputs& inputs) {
    if constexpr (I < kKnown) {
      return pass<Parameter<I>>(std::get<I>(inputs));
    } else {
      return pass<Parameter<I>>(*std::get<I>(inputs));
    }
  }

  /// As in Python, a call's backward hooks are those that the module had when the call began,
  /// and the graph keeps the module alive for them.
  std::shared_ptr<BackwardCall> start_backward() {
    std::vector<BackwardCall::Hook> bound;
    for (auto& entry : hooks_.backward.snapshot()) {
      bound.emplace_back([self = std::shared_ptr<HookedModule>(this->shared_from_this(), this),
                          hook = std::move(entry.call)](Gradients& in, const Gradients& out) {
        hook(*self, in, out);
      });
    }
    if (bound.empty()) {
      return nullptr;
    }
    return std::make_shared<BackwardCall>(torch::nn::Module::name(), std::move(bound));
  }

  /// `name()` caches the name of the object's class in a mutable member. Make that `Impl`'s.
  bool keep_name() {
    const std::string& name = torch::nn::Module::name();
    if (name.starts_with("fxhooks::detail::")) {
      const_cast<std::string&>(name) = c10::demangle(typeid(Impl).name());
    }
    return true;
  }

  Hooks hooks_;
  std::shared_ptr<Impl> plain_clone_;  // What reset() built may still point into it.
  CloneRelay<Hooks> relay_{torch::nn::Module::parameters_, hooks_};
  [[maybe_unused]] bool named_ = keep_name();
};

/// The class of the object itself. It hides the overloads of `forward` behind a single one, as
/// AnyModule and Sequential need to take its address.
template <typename Impl, typename Signature>
class HookedImpl;

template <typename Impl, typename Returned, typename... Args>
class HookedImpl<Impl, Returned(Args...)> : public HookedModule<Impl, Returned(Args...)> {
  using Base = HookedModule<Impl, Returned(Args...)>;

 public:
  using Base::Base;

  std::remove_cvref_t<Returned> forward(Args... args) {
    return Base::call_with_hooks(std::forward<Args>(args)...);
  }

  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<torch::Device>& device = std::nullopt) const override {
    auto plain = std::dynamic_pointer_cast<Impl>(Impl::clone(device));
    std::shared_ptr<HookedImpl> copy;
    TORCH_CHECK(plain && std::is_copy_constructible_v<Impl>, "Cannot clone the hooked ",
                torch::nn::Module::name(),
                ": it must be copyable, and derive from Cloneable of its own class.");
    if constexpr (std::is_copy_constructible_v<Impl>) {
      copy = std::make_shared<HookedImpl>(std::as_const(*plain));
      copy->become_clone_of(*this, std::move(plain));
    }
    return copy;
  }
};

}  // namespace fxhooks::detail
