// Full backward hooks: an identity node on each side of a call catches its gradients.
#pragma once

#include <fxhooks/detail/tensor_slots.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace fxhooks::detail {

using Gradients = std::vector<torch::Tensor>;

struct BackwardHookFunction : torch::autograd::Function<BackwardHookFunction> {
  static Gradients forward(torch::autograd::AutogradContext* context, at::TensorList tensors) {
    Gradients constants;
    std::copy_if(tensors.begin(), tensors.end(), std::back_inserter(constants),
                 [](const auto& tensor) { return !tensor.requires_grad(); });
    context->mark_non_differentiable(constants);
    return tensors.vec();
  }

  static Gradients backward(torch::autograd::AutogradContext*, Gradients gradients) {
    return gradients;
  }
};

/// The backward hooks of one call. The autograd graph owns it.
class BackwardCall : public std::enable_shared_from_this<BackwardCall> {
 public:
  using Hook = std::function<void(Gradients&, const Gradients&)>;

  BackwardCall(std::string module_name, std::vector<Hook> hooks)
      : module_name_(std::move(module_name)), hooks_(std::move(hooks)) {}

  void watch_inputs(const Slots& slots) {
    inputs_ = watch(slots, [self = shared_from_this()](const auto& leaving, const auto&) {
      return self->on_grad_input(leaving);
    });
  }

  void watch_outputs(const Slots& slots) {
    outputs_ = watch(slots, [self = shared_from_this()](const auto&, const auto& arriving) {
      self->on_grad_output(arriving);
      return arriving;
    });
  }

 private:
  /// The positions of the tensors that pass through an identity node.
  struct Side {
    std::size_t size = 0;
    std::vector<std::size_t> positions;

    Gradients spread(const Gradients& gradients) const {
      Gradients result(size);
      for (std::size_t i = 0; i < positions.size(); ++i) {
        result[positions[i]] = gradients[i];
      }
      return result;
    }
  };

  static Side watch(const Slots& slots,
                    std::function<Gradients(const Gradients&, const Gradients&)> hook) {
    Side side{slots.size(), {}};
    const auto needs_grad = [](const auto* tensor) { return tensor && tensor->requires_grad(); };
    if (!torch::GradMode::is_enabled() || std::none_of(slots.begin(), slots.end(), needs_grad)) {
      return side;
    }
    Gradients tensors;
    for (std::size_t position = 0; position < slots.size(); ++position) {
      if (slots[position]) {
        side.positions.push_back(position);
        tensors.push_back(*slots[position]);
      }
    }
    tensors = BackwardHookFunction::apply(at::TensorList(tensors));
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      *slots[side.positions[i]] = tensors[i];
    }
    (*std::find_if(slots.begin(), slots.end(), needs_grad))
        ->grad_fn()
        ->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(std::move(hook)));
    return side;
  }

  void on_grad_output(const Gradients& gradients) {
    grad_output_ = outputs_.spread(gradients);
    if (!inputs_.positions.empty()) {
      return;
    }
    // No input needs a gradient, so nothing later would run the hooks.
    for (const auto& gradient : run_hooks({})) {
      TORCH_CHECK(!gradient.defined(), "A backward hook of ", module_name_,
                  " set grad_input, but no input requires a gradient. Leave it undefined.");
    }
  }

  Gradients on_grad_input(const Gradients& gradients) {
    if (!grad_output_) {
      return gradients;  // They did not come through the outputs, as in a double backward.
    }
    const auto grad_input = run_hooks(gradients);
    Gradients result;
    for (const auto position : inputs_.positions) {
      const auto& before = gradients[result.size()];
      const auto& after = grad_input[position];
      // The engine checks gradients before a node's hooks, and not after.
      TORCH_CHECK(
          !before.defined() || !after.defined() ||
              (after.sizes() == before.sizes() && after.options().type_equal(before.options())),
          "A backward hook of ", module_name_, " replaced grad_input[", position, "], ",
          before.toString(), before.sizes(), ", with ", after.toString(), after.sizes(),
          ". Keep its shape, dtype and device.");
      result.push_back(after);
    }
    return result;
  }

  Gradients run_hooks(const Gradients& gradients) {
    const auto grad_output = *std::exchange(grad_output_, std::nullopt);
    auto grad_input = inputs_.spread(gradients);
    for (const auto& hook : hooks_) {
      hook(grad_input, grad_output);
      TORCH_CHECK(grad_input.size() == inputs_.size, "A backward hook of ", module_name_, " left ",
                  grad_input.size(), " items in grad_input. Keep one for each of the ",
                  inputs_.size, " arguments of forward.");
    }
    return grad_input;
  }

  std::string module_name_;
  std::vector<Hook> hooks_;
  Side inputs_;
  Side outputs_;
  std::optional<Gradients> grad_output_;
};

}  // namespace fxhooks::detail
