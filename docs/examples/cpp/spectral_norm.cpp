// Spectral norm as a pre-hook, with the arithmetic of Python's torch.nn.utils.spectral_norm.
#include <fxhooks/hooked.h>

#include <iomanip>
#include <iostream>

torch::Tensor normalize(const torch::Tensor& vector) {
  return vector / vector.norm().clamp_min(1e-12);
}

/// The registered parameter stays the raw weight, and the member that forward reads is replaced.
template <typename Layer>
fxhooks::RemovableHandle spectral_norm(Layer& layer) {
  const auto matrix = layer->weight.detach().flatten(1);
  layer->register_buffer("weight_u", normalize(torch::randn(matrix.size(0), matrix.options())));
  layer->register_buffer("weight_v", normalize(torch::randn(matrix.size(1), matrix.options())));
  return layer->register_forward_pre_hook([](auto& module, auto& /*inputs*/) {
    const auto raw = module.named_parameters()["weight"];
    auto u = module.named_buffers()["weight_u"];
    auto v = module.named_buffers()["weight_v"];
    if (module.is_training()) {  // One step of power iteration.
      const torch::NoGradGuard no_grad;
      v.copy_(normalize(raw.flatten(1).t().mv(u)));
      u.copy_(normalize(raw.flatten(1).mv(v)));
    }
    module.weight = raw / u.clone().dot(raw.flatten(1).mv(v.clone()));
  });
}

int main() {
  torch::manual_seed(0);
  fxhooks::Hooked<torch::nn::Linear> fc(8, 4);
  spectral_norm(fc);

  const auto x = torch::randn({16, 8});
  torch::optim::SGD optimizer(fc->parameters(), 0.1);
  for (int step = 0; step < 5; ++step) {
    optimizer.zero_grad();
    const auto loss = (fc(x) - 1).square().mean();
    loss.backward();
    optimizer.step();
    std::cout << std::setprecision(7) << loss.item<float>() << '\n';
  }
}
