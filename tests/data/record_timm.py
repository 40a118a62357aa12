"""Records what timm's pretrained ResNet-18 computes, into timm_resnet18.npy.

python -m tests.data.record_timm
"""

import numpy as np
import timm
import torch

from tests.helpers import DATA, array

net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
images = torch.tensor(array((4, 64, 64, 3))).movedim(-1, 1)
np.save(DATA / "timm_resnet18.npy", net(images).detach().numpy())
