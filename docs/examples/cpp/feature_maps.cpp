// Reads the feature maps of layer1 and layer4 from the ResNet that export_resnet.py wrote.
#include <fxhooks/model.h>
#include <torch/torch.h>

#include <fstream>
#include <iostream>

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: feature_maps resnet.pt2 features.pt\n";
    return 2;
  }
  fxhooks::Model model(arguments[1]);

  c10::Dict<std::string, at::Tensor> results;
  for (const auto& path : model.hook_points()) {
    model.register_forward_hook(path, [&results, path](std::vector<at::Tensor>& outputs) {
      std::cout << path << ' ' << outputs[0].sizes() << '\n';
      results.insert_or_assign(path, outputs[0]);
    });
  }

  const auto images = torch::randn({3, 3, 224, 224});
  results.insert("images", images);
  results.insert("logits", model.run({images})[0]);

  const auto bytes = torch::pickle_save(results);  // For Python's torch.load.
  std::ofstream(arguments[2], std::ios::binary).write(bytes.data(), std::ssize(bytes));
}
