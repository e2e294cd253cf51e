"""Target: the forward FLOPs of each torchvision classifier match the published value to 0.5% or three decimals."""

import torch
from helpers.pairs import conclude, verdict
from torchvision import models

from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.counting import count


def main():
    names = models.list_models(module=models)
    agreeing = 0
    for name in names:
        weights = models.get_model_weights(name).DEFAULT
        side = weights.transforms().crop_size[0]
        settings = {"image_size": side} if name.startswith("vit") else {}
        settings |= {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        # Shapes alone decide the count, so the large models need neither memory nor arithmetic.
        with torch.device("meta"):
            x = torch.empty(1, 3, side, side)
        try:
            with torch.device("meta"):
                model = models.get_model(name, **settings)
        except (RuntimeError, NotImplementedError):  # Its constructor reads tensors' values.
            model = models.get_model(name, **settings).to("meta")
        tree = Tree(model.eval())
        counts = count(tree, torch.no_grad()(lambda model=model, x=x: model(x)))
        ours, published = counts.columns(len(tree))["forward_flops"][0] / 2e9, weights.meta["_ops"]
        if round(ours, 3) == published or abs(ours / published - 1) <= 0.005:
            agreeing += 1
        else:
            print(f"{name}: {ours:.3f} G multiply-adds, published {published}: {verdict(name, False)}")
    print(f"{agreeing} of {len(names)} agree")
    conclude()


if __name__ == "__main__":
    main()
