#include <fxhooks/model.h>

#include <fstream>
#include <iterator>
#include <thread>

#include "harness.h"

using fxhooks::Model;

namespace {

Tensors read_tensors(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const auto list = torch::pickle_load({std::istreambuf_iterator<char>(file), {}});
  Tensors tensors;
  for (const auto& item : list.toListRef()) {
    tensors.push_back(item.toTensor());
  }
  return tensors;
}

void twice(Tensors& values) { values[0] = values[0] * 2; }

/// For the `Zoo` of exported_models.py.
Tensors example(int64_t batch = 2) { return {wave({batch, 4}), wave({batch, 4}, 1)}; }

}  // namespace

/// Arguments: the model, its inputs, then for each hook an action, "pre" or "post", and a path.
CASE(run_with_hooks) {
  Model model(arguments[0]);
  std::vector<std::pair<std::string, Tensors>> seen;
  for (std::size_t i = 2; i < arguments.size(); i += 3) {
    const auto &action = arguments[i], &side = arguments[i + 1], &path = arguments[i + 2];
    const auto hook = [&](Tensors& values) {
      if (action == "read") {
        seen.emplace_back(side + " " + path, values);  // Printed after the run, to show they last.
      } else if (action == "change") {
        values[0].mul_(2);
      } else {
        for (auto& value : values) {
          value = value * 2 + 1;
        }
      }
    };
    side == "pre" ? model.register_forward_pre_hook(path, hook)
                  : model.register_forward_hook(path, hook);
  }
  const auto inputs = read_tensors(arguments[1]);
  torch::manual_seed(0);
  for (int call = 0; call < 2; ++call) {
    const auto outputs = model.run(inputs);
    for (const auto& [name, values] : std::exchange(seen, {})) {
      event(name, values);
    }
    event("outputs", outputs);
    event("inputs", inputs);
  }
}

/// Arguments: the `Trainee` of exported_models.py, then batch sizes.
CASE(run_batches) {
  Model model(arguments[0]);
  torch::manual_seed(0);
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    event("outputs", model.run({wave({std::stoi(arguments[i]), 2, 3})}));
  }
}

CASE(list_hook_points) {
  for (const auto& path : Model(arguments[0]).hook_points()) {
    event(path, {});
  }
}

CASE(check_an_unknown_path_lists_the_known_ones) {
  Model model(arguments[0]);
  EXPECT_ERROR("no hook point 'stme'. It has '', 'stem', ",
               model.register_forward_hook("stme", twice));
}

CASE(check_bad_inputs) {
  Model model(arguments[0]);
  const auto x = wave({2, 4});
  EXPECT_ERROR("takes 2 tensors, but was given 1", model.run({x}));
  EXPECT_ERROR("float32[batch, 4] on cpu, but is float32[2, 5]", model.run({wave({2, 5}), x}));
  EXPECT_ERROR("but is float32[3, 4] on cpu, with batch = 2", model.run({x, wave({3, 4})}));
  EXPECT_ERROR("but is float64", model.run({x, x.to(torch::kDouble)}));
  EXPECT_ERROR("but is float32[4]", model.run({x[0], x}));
  EXPECT_ERROR("but is an undefined tensor", model.run({x, Tensor()}));
  EXPECT_ERROR("must be a dense", model.run({x, x.to_sparse()}));
  EXPECT_ERROR("batch is empty", model.run(example(0)));
}

CASE(check_inputs_of_any_layout_in_any_mode) {
  Model model(arguments[0]);
  const auto expected = model.run(example())[0];
  auto inputs = example();
  inputs[0] = inputs[0].t().contiguous().t().requires_grad_();
  EXPECT(model.run(inputs)[0].equal(expected));
  model.register_forward_hook("stem", [](Tensors& out) { out[0] = out[0].t().contiguous().t(); });
  const c10::InferenceMode inference;
  EXPECT(model.run(example())[0].equal(expected));
}

CASE(check_bad_hooks_leave_the_model_usable) {
  Model model(arguments[0]);
  const auto expected = model.run(example())[0];
  const auto with = [&](const std::string& path, std::function<void(Tensors&)> hook) {
    const auto handle = model.register_forward_pre_hook(path, hook);
    const auto remove = c10::make_scope_exit([&] { handle.remove(); });
    model.run(example());
  };
  EXPECT_ERROR("pre-hook of module 'stem' left 0", with("stem", [](auto& in) { in.clear(); }));
  EXPECT_ERROR("with float32[1]", with("stem", [](auto& in) { in[0] = wave({1}); }));
  EXPECT_ERROR("with int64", with("", [](auto& in) { in[0] = in[0].to(torch::kLong); }));
  EXPECT_ERROR("with an undefined", with("stem", [](auto& in) { in[0] = Tensor(); }));
  EXPECT_ERROR("Assign a new tensor", with("branch", [](auto& in) { in[0].mul_(2); }));
  EXPECT_ERROR("A hook ran the model", with("stem", [&](auto&) { model.run(example()); }));

  int thrown = 0, later_calls = 0;
  model.register_forward_hook("", [&](auto&) { ++later_calls; });
  try {
    with("stem", [](auto&) { throw 7; });
  } catch (int value) {
    thrown = value;
  }
  EXPECT(thrown == 7 && later_calls == 0);
  EXPECT(model.run(example())[0].equal(expected) && later_calls == 1);
}

CASE(check_each_model_has_its_own_hooks) {
  fxhooks::RemovableHandle handle;
  {
    Model first(arguments[0]), second(arguments[0]);
    const auto plain = first.run(example())[0];
    Tensor nested;
    first.register_forward_hook("stem", [&](auto&) { nested = second.run(example())[0]; });
    handle = first.register_forward_hook("", twice);
    EXPECT(first.run(example())[0].equal(plain * 2) && nested.equal(plain));
    Model moved(std::move(first));
    EXPECT(moved.run(example())[0].equal(plain * 2));
    handle.remove();
    EXPECT(moved.run(example())[0].equal(plain));
  }
  handle.remove();
}

CASE(check_the_order_of_hooks) {
  Model model(arguments[0]);
  std::string order;
  fxhooks::RemovableHandle once;
  model.register_forward_hook("stem", [&](auto&) { order += 'a'; });
  once = model.register_forward_hook("stem", [&](auto&) {
    once.remove();
    order += 'b';
  });
  model.register_forward_hook("stem", [&](auto&) { order += 'c'; }, true);
  model.run(example());
  model.run(example());
  EXPECT(order == "cabca");
}

CASE(check_threads_share_a_model) {
  Model model(arguments[0]);
  std::atomic<int> calls = 0, right = 0;
  const Tensors expected{model.run(example(1))[0], model.run(example(2))[0]};
  model.register_forward_hook("stem", [&](auto&) { ++calls; });
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, which = thread % 2] {
      for (int call = 0; call < 20; ++call) {
        const auto handle = model.register_forward_pre_hook("stem", [](auto&) {});
        right += model.run(example(which + 1))[0].allclose(expected[which]);
        handle.remove();
      }
    });
  }
  for (auto& thread : threads) {
    thread.join();
  }
  EXPECT(calls == 80 && right == 80);
}
