#include <fxhooks/hooked.h>

#include <sstream>
#include <thread>

#include "harness.h"

namespace nn = torch::nn;
using fxhooks::Hooked;

namespace {

struct MixImpl : nn::Module {
  std::tuple<Tensor, Tensor> forward(const Tensor& a, double scale, Tensor b) {
    return {a * b * scale, a + b};
  }
};
TORCH_MODULE(Mix);

struct Moments {
  Tensor mean;
  int64_t count;
  std::optional<Tensor> square;
};

struct Statistics : nn::Module {
  Moments forward(Tensor x) const { return {x.mean(0), x.size(0), x.square()}; }
};

struct Affine : nn::Module {
  Tensor forward(const Tensor& x, double scale = 2, double shift = 1) { return x * scale + shift; }
};

struct Overloaded : nn::Module {
  Tensor forward(const Tensor& x) { return x + 1; }
  Tensor forward(const Tensor& x, const Tensor& y) { return x + y; }
};

struct Sink : nn::Module {
  void forward(std::unique_ptr<int> value, int& total) { total += *value; }
};

struct Interface : nn::Module {
  virtual Tensor forward(Tensor x) { return x; }
};

struct NetImpl : nn::Cloneable<NetImpl> {
  NetImpl() { reset(); }

  void reset() override {
    fc = register_module("fc", Hooked<nn::Linear>(3, 2));
    act = register_module("act", Hooked<nn::Tanh>());
    fc->register_forward_hook([this](auto&, const auto&, auto&) { ++calls; });
  }

  Tensor forward(const Tensor& x) { return act(fc(x)); }

  Hooked<nn::Linear> fc{nullptr};
  Hooked<nn::Tanh> act{nullptr};
  int calls = 0;
};
TORCH_MODULE(Net);

const auto twice = [](auto&, const auto&, auto& output) { output = output * 2; };

auto log_gradients(std::string name) {
  return [name](auto&, Tensors& grad_input, const Tensors& grad_output) {
    event(name + " grad_input", grad_input);
    event(name + " grad_output", grad_output);
  };
}

template <typename Module>
void log_all(const std::string& name, Module& module) {
  module->register_forward_pre_hook(
      [name](auto&, auto& inputs) { event(name + " pre", {std::get<0>(inputs)}); });
  module->register_forward_hook([name](auto&, const auto& inputs, auto& output) {
    event(name + " post", {std::get<0>(inputs), output});
  });
  module->register_full_backward_hook(log_gradients(name));
}

void log_parameter_gradients(const nn::Module& module) {
  for (const auto& parameter : module.named_parameters()) {
    event(parameter.key(), {parameter->grad()});
  }
}

}  // namespace

// Cases with a twin in test_hooked.py.

CASE(twin_replacing_hooks_in_a_sequential) {
  Hooked<nn::Linear> first(3, 4), last(4, 2);
  Hooked<nn::Tanh> act;
  Hooked<nn::Sequential> net(first, act, last);
  set_weights(*net);
  first->register_forward_pre_hook([](auto&, auto& inputs) {
    auto& [x] = inputs;
    x = x + 1;
  });
  act->register_forward_hook(twice);
  last->register_full_backward_hook([](auto&, auto& in, const auto&) { in[0] = in[0] * 3; });
  log_all("first", first);
  log_all("act", act);
  log_all("last", last);
  log_all("net", net);
  act->register_forward_hook([](auto&, const auto&, auto& output) { output = output - 1; }, true);
  for (const bool input_needs_grad : {true, false}) {
    const auto x = wave({2, 3}).requires_grad_(input_needs_grad);
    net(x).square().sum().backward();
    event("x", {x.grad()});
    log_parameter_gradients(*net);
  }
}

CASE(twin_several_arguments_and_results) {
  Hooked<Mix> mix;
  mix->register_forward_pre_hook([](auto&, auto& inputs) { std::get<1>(inputs) += 1; });
  mix->register_forward_hook([](auto&, const auto& inputs, auto& output) {
    std::get<0>(output) = std::get<0>(output) + std::get<2>(inputs);
  });
  mix->register_full_backward_hook(log_gradients("mix"));
  for (const bool b_needs_grad : {true, false}) {
    const auto a = wave({3}).requires_grad_(), b = wave({3}, 1).requires_grad_(b_needs_grad);
    const auto [product, sum] = mix(a, 2, b);
    event("outputs", {product, sum});
    (b_needs_grad ? product + sum : product).sum().backward();
    event("gradients", {a.grad(), b.grad()});
  }
}

CASE(twin_struct_result) {
  Hooked<Statistics> statistics;
  statistics->register_forward_hook([](auto&, const auto&, Moments& out) { out.mean = -out.mean; });
  statistics->register_full_backward_hook(log_gradients("statistics"));
  const auto x = wave({2, 3}).requires_grad_();
  const auto moments = statistics(x);
  (moments.mean * *moments.square).sum().backward();
  event("x", {x.grad()});
}

CASE(twin_module_called_twice_and_double_backward) {
  Hooked<nn::Linear> fc(3, 3);
  set_weights(*fc);
  log_all("fc", fc);
  const auto x = wave({2, 3}).requires_grad_();
  const auto loss = fc(fc(x).tanh()).square().sum();
  const auto gradient = torch::autograd::grad({loss}, {x}, {}, true, true)[0];
  gradient.square().sum().backward();
  event("x", {gradient, x.grad()});
}

CASE(twin_hooks_changed_during_a_call) {
  Hooked<nn::Linear> fc(3, 3);
  fxhooks::RemovableHandle self, sibling, later, backward;
  self = fc->register_forward_pre_hook([&](auto& module, auto&) {
    self.remove();
    sibling.remove();
    later.remove();
    backward.remove();
    module.register_forward_pre_hook([](auto&, auto&) { event("added pre", {}); });
    module.register_forward_hook([](auto&, auto&, auto&) { event("added post", {}); });
    event("self", {});
  });
  sibling = fc->register_forward_pre_hook([](auto&, auto&) { event("sibling", {}); });
  later = fc->register_forward_hook([](auto&, auto&, auto&) { event("later", {}); });
  backward = fc->register_full_backward_hook([](auto&, auto&, auto&) { event("backward", {}); });
  for (int call = 0; call < 2; ++call) {
    fc(wave({2, 3}).requires_grad_()).sum().backward();
  }
}

CASE(twin_lstm) {
  Hooked<nn::LSTM> lstm(3, 2);
  set_weights(*lstm);
  lstm->register_forward_hook([](auto&, const auto&, auto& output) {
    auto& [sequence, state] = output;
    sequence = sequence + std::get<1>(state);
  });
  lstm->register_full_backward_hook(log_gradients("lstm"));
  const auto x = wave({4, 2, 3}).requires_grad_();
  const auto sequence = std::get<0>(lstm(x));
  sequence.sum().backward();
  event("result", {sequence, x.grad()});
  log_parameter_gradients(*lstm);
}

// Cases that check themselves.

CASE(check_declared_defaults_are_shown_to_hooks) {
  Hooked<nn::MultiheadAttention> attention(4, 2);
  const auto x = wave({3, 2, 4});
  const auto expected = std::get<0>(attention(x, x, x));
  std::vector<bool> need_weights;
  attention->register_forward_pre_hook(
      [&](auto&, auto& inputs) { need_weights.push_back(std::get<4>(inputs)); });
  EXPECT(std::get<0>(attention(x, x, x)).allclose(expected));
  EXPECT(!std::get<1>(attention->forward(x, x, x, {}, false)).defined());
  nn::AnyModule any(attention);
  EXPECT(std::get<0>(any.forward<std::tuple<Tensor, Tensor>>(x, x, x)).allclose(expected));
  EXPECT(need_weights == std::vector<bool>{true, false, true});
}

CASE(check_undeclared_defaults_are_optional) {
  Hooked<Affine> affine;
  const auto x = wave({3});
  std::optional<double> scale, shift, seen;
  affine->register_forward_pre_hook([&](auto&, auto& inputs) {
    seen = std::get<1>(inputs);
    std::get<1>(inputs) = scale ? scale : seen;
    std::get<2>(inputs) = shift;
  });
  EXPECT(affine(x).equal(x * 2 + 1) && !seen);
  EXPECT(affine(x, 3).equal(x * 3 + 1) && seen == 3);
  shift = 5;
  EXPECT_ERROR("left argument 1 without a value", affine(x));
  scale = 4;
  EXPECT(affine(x).equal(x * 4 + 5));
}

CASE(check_other_kinds_of_forward) {
  const auto x = wave({3});
  Hooked<Overloaded, Tensor(const Tensor&, const Tensor&)> binary;
  binary->register_forward_hook(twice);
  EXPECT(binary(x, x).equal(x * 4));

  Hooked<nn::Sequential, std::tuple<Tensor, Tensor>(Tensor, double, Tensor)> pair{{"mix", Mix()}};
  pair->register_forward_pre_hook([](auto&, auto& inputs) { std::get<1>(inputs) = 0; });
  EXPECT(std::get<0>(pair(x, 1, x)).eq(0).all().item<bool>());
  EXPECT(pair->named_children().contains("mix"));

  Hooked<Sink> sink;
  sink->register_forward_pre_hook([](auto&, auto& inputs) { *std::get<0>(inputs) += 1; });
  int total = 0;
  sink(std::make_unique<int>(4), total);
  EXPECT(total == 5);

  Hooked<Interface> dynamic;
  dynamic->register_forward_hook(twice);
  EXPECT(static_cast<Interface&>(*dynamic).forward(x).equal(x * 2));
}

CASE(check_it_passes_for_the_plain_module) {
  Hooked<nn::Linear> fc(3, 2);
  fc->register_forward_hook(twice);
  nn::Sequential hooked(fc), plain(nn::Linear(3, 2));
  EXPECT(hooked->named_parameters().keys() == plain->named_parameters().keys());
  EXPECT(c10::str(hooked) == c10::str(plain));
  EXPECT(fc->name() == plain[0]->name());
  EXPECT(hooked[0]->as<nn::Linear>() && hooked[0]->as<Hooked<nn::Linear>>());

  const auto x = wave({2, 3});
  std::stringstream saved, saved_again;
  torch::save(hooked, saved);
  torch::load(plain, saved);
  EXPECT(hooked->forward(x).equal(plain->forward(x) * 2));
  set_weights(*plain);
  torch::save(plain[0], saved_again);
  torch::load(fc, saved_again);
  EXPECT(fc(x).equal(plain->forward(x) * 2));

  hooked->to(torch::kDouble);
  EXPECT(fc(x.to(torch::kDouble)).allclose(plain->forward(x).to(torch::kDouble) * 2));

  nn::Linear existing(3, 2);
  Hooked<nn::Linear> wrapped(*existing);
  EXPECT(wrapped->weight.is_same(existing->weight));
}

CASE(check_a_clone_has_the_hooks_but_not_the_handles) {
  Hooked<nn::Linear> fc(3, 2);
  const auto handle = fc->register_forward_hook(twice);
  int backward_calls = 0;
  fc->register_full_backward_hook([&](auto&, auto&, auto&) { ++backward_calls; });
  Hooked<nn::Sequential> inner(fc);
  inner->register_forward_hook(twice);
  nn::Sequential net(inner);
  nn::Sequential copy(std::dynamic_pointer_cast<nn::SequentialImpl>(net->clone()));
  const auto x = wave({2, 3});
  EXPECT(copy->forward(x).equal(net->forward(x)));
  EXPECT(!copy->parameters()[0].is_same(fc->weight));
  handle.remove();
  EXPECT(copy->forward(x).equal(net->forward(x) * 2));
  copy->forward(x).sum().backward();
  EXPECT(backward_calls == 1 && !fc->weight.grad().defined());
}

CASE(check_a_cloned_parent_keeps_the_hooks_of_its_children) {
  Net net;
  const auto x = wave({2, 3});
  const auto unhooked = net(x);
  net->fc->register_forward_hook(twice);
  net->act->register_forward_hook(twice);
  const auto expected = net(x);
  EXPECT(!expected.allclose(unhooked));
  Net copy(std::dynamic_pointer_cast<NetImpl>(net->clone()));
  Net second(std::dynamic_pointer_cast<NetImpl>(copy->clone()));
  EXPECT(copy(x).equal(expected) && second(x).equal(expected));
  // The hook that reset() registers counts for the parent that registered it.
  EXPECT(net->calls == 2 && copy->calls == 3 && second->calls == 3);
  EXPECT(copy->named_parameters().keys() == net->named_parameters().keys());
}

CASE(check_a_handle_and_a_graph_outlive_their_module) {
  fxhooks::RemovableHandle handle;
  handle.remove();
  std::weak_ptr<nn::Module> module;
  Tensor loss;
  int64_t seen = 0;
  {
    Hooked<nn::Linear> fc(3, 2);
    module = fc.ptr();
    handle = fc->register_full_backward_hook(
        [&](nn::LinearImpl& linear, auto&, auto&) { seen = linear.weight.numel(); });
    loss = fc(wave({2, 3})).sum();
  }
  loss.backward();
  EXPECT(seen == 6);
  loss.reset();
  EXPECT(module.expired());
  handle.remove();
  handle.remove();
}

CASE(check_a_hook_keeps_its_state_and_may_own_its_handle) {
  Hooked<nn::Tanh> act;
  auto handle = std::make_shared<fxhooks::RemovableHandle>();
  auto& slot = *handle;
  int seen = 0;
  slot = act->register_forward_pre_hook(
      [&seen, handle = std::move(handle), calls = std::make_unique<int>(0)](auto&, auto&) {
        if (++*calls == 2) {
          handle->remove();
        }
        seen = *calls;
      });
  for (int call = 0; call < 4; ++call) {
    act(wave({1}));
  }
  EXPECT(seen == 2);
}

CASE(check_errors_from_hooks) {
  Hooked<nn::Linear> fc(3, 2);
  const auto x = wave({2, 3}).requires_grad_();
  auto handle = fc->register_forward_hook([](auto&, auto&, auto&) { TORCH_CHECK(false, "mine"); });
  EXPECT_ERROR("mine", fc(x));
  handle.remove();

  std::function<void(Tensors&)> change;
  fc->register_full_backward_hook([&](auto&, auto& grad_input, auto&) { change(grad_input); });
  change = [](Tensors& grad_input) { grad_input.clear(); };
  EXPECT_ERROR("LinearImpl left 0 items in grad_input", fc(x).sum().backward());
  change = [](Tensors& grad_input) { grad_input[0] = wave({5}); };
  EXPECT_ERROR("Keep its shape", fc(x).sum().backward());
  EXPECT_ERROR("no input requires a gradient", fc(x.detach()).sum().backward());
  EXPECT_ERROR("modified inplace", fc(x).relu_());
  const torch::NoGradGuard no_grad;
  EXPECT(!fc(x).relu_().requires_grad());
}

CASE(check_threads_call_and_change_hooks_at_once) {
  Hooked<nn::Tanh> act;
  std::atomic<int> calls = 0;
  act->register_forward_hook([&](auto&, auto&, auto&) { ++calls; });
  const auto x = wave({2});
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&] {
      for (int call = 0; call < 200; ++call) {
        const auto handle = act->register_forward_hook(twice);
        act(x);
        handle.remove();
      }
    });
  }
  for (auto& thread : threads) {
    thread.join();
  }
  EXPECT(calls == 800 && act(x).equal(x.tanh()));
}
