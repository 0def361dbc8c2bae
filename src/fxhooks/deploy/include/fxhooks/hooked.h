// Hooks for torch::nn modules.
#pragma once

#include <fxhooks/detail/hooked_module.h>
#include <fxhooks/removable_handle.h>
#include <torch/torch.h>

#include <initializer_list>
#include <memory>
#include <type_traits>
#include <utility>

namespace fxhooks {

/// A module holder, like `torch::nn::Linear`, whose module takes hooks.
///
///     fxhooks::Hooked<torch::nn::Linear> fc(4, 32);
///     auto handle = fc->register_forward_hook(
///         [](auto& module, const auto& inputs, auto& output) { output = output * 2; });
///
/// `Module` is a holder or a module's class. `Signature` picks one of several `forward`s.
template <typename Module, typename Signature = detail::SignatureOf<Module>>
class Hooked : public torch::nn::ModuleHolder<
                   detail::HookedImpl<typename detail::Contained<Module>::type, Signature>> {
  using Plain = typename detail::Contained<Module>::type;
  using Holder = torch::nn::ModuleHolder<detail::HookedImpl<Plain, Signature>>;
  using NamedModules = std::initializer_list<torch::nn::NamedAnyModule>;

 public:
  using Impl = detail::HookedModule<Plain, Signature>;
  using Inputs = typename Impl::Inputs;
  using Output = typename Impl::Output;

  using Holder::Holder;

  Hooked() = default;

  Hooked(NamedModules modules)
    requires std::is_base_of_v<torch::nn::SequentialImpl, Plain>
      : Holder(std::make_shared<typename Holder::ContainedType>(modules)) {}

  Impl* operator->() { return this->get(); }
  const Impl* operator->() const { return this->get(); }

  template <typename... Args>
  auto operator()(Args&&... args) {
    return (*this)->forward(std::forward<Args>(args)...);
  }
};

}  // namespace fxhooks
