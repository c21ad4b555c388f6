from torch import nn

from milbench.models.base import Bag, Model, Output
from milbench.models.blocks import class_margins


class MeanPool(Model):
    """A linear head on the mean tile.

    A tile's score is how far the head, applied to that tile alone, favours the predicted class.
    """

    name = "mean"
    stackable = True
    usual_lr = 1e-3

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.head = nn.Linear(features, classes)

    def forward(self, bag: Bag) -> Output:
        if bag.mask is None:
            pooled = bag.features.mean(1)
        else:
            shares = bag.mask / bag.mask.sum(1, keepdim=True)
            pooled = (shares[:, None].to(bag.features.dtype) @ bag.features).squeeze(1)
        logits = self.head(pooled)
        if self.training:  # nothing reads the scores, which would cost another pass over the bag
            return Output(logits, bag.features[..., 0])
        return Output(logits, class_margins(self.head, bag.features, logits))
