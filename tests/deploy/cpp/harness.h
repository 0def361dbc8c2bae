// A case either checks itself, or prints events for Python to compare with its own.
#pragma once

#include <torch/torch.h>

#include <map>
#include <string>
#include <vector>

using torch::Tensor;
using Tensors = std::vector<Tensor>;
using Arguments = std::vector<std::string>;
using Case = void (*)(const Arguments&);

std::map<std::string, Case>& cases();

#define CASE(name)                                                       \
  static void name(const Arguments&);                                    \
  static const bool name##_listed = cases().emplace(#name, name).second; \
  static void name(const Arguments& arguments)

#define EXPECT(...) TORCH_CHECK((__VA_ARGS__), __FILE__, ":", __LINE__, ": " #__VA_ARGS__)
#define EXPECT_ERROR(text, ...) expect_error(text, [&] { __VA_ARGS__; })

void expect_error(const std::string& text, const std::function<void()>& action);

/// Prints one line of JSON.
void event(const std::string& name, const Tensors& tensors);

/// The same values as `wave` and `set_weights` in cpp_programs.py.
Tensor wave(at::IntArrayRef sizes, double phase = 0);
void set_weights(torch::nn::Module& module);
