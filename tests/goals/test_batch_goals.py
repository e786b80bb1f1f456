"""`attack_images` selects goals from the clean logits of a batch."""

import numpy as np
import pytest
import torch
from torch import nn
from toys import create_gray_images, create_linear_model

from mlat.api import attack_images


class ModelWithConstantOutput(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = create_linear_model(3)

    def forward(self, pixels):
        logits = self.model(pixels)
        return torch.cat([logits, torch.ones_like(logits[:, :1])], 1)


@pytest.mark.parametrize("options", [{"target": torch.zeros(8, 4)}, {"type": "hide-all"}])
def test_constant_output_is_excluded_from_goal(options):
    result = attack_images(ModelWithConstantOutput(), create_gray_images(8), eps=0.3, **options)
    assert torch.equal(result.eligible, (result.clean_logits[:, :3] >= 0).any(1))
    assert result.eligible.any() and torch.equal(result.success, result.eligible)
    assert not result.attacked[:, 3].any() and result.target[:, 3].all()


def test_extreme_flips_every_output_that_is_not_constant():
    result = attack_images(
        ModelWithConstantOutput(), create_gray_images(2), type="extreme", eps=0.3
    )
    assert result.success.all() and result.attacked.tolist() == [[True, True, True, False]] * 2


@pytest.mark.parametrize("label", [1, np.int64(1), torch.tensor(1)])
def test_label_accepts_any_integer_type(label):
    options = {"type": "augmentation", "label": label, "method": "fgs"}
    result = attack_images(create_linear_model(3), create_gray_images(8), **options)
    assert result.attacked.any(0).tolist() == [False, True, False]
