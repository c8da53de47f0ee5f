import torch

import rlrec


@rlrec.batched(tensors=True)
def pushing(observations, steps, is_first, device):
    seen = observations["actor"]
    assert torch.is_tensor(seen) and device == "cpu" and torch.equal(is_first, steps == 0)
    actions = seen[:, :1] + torch.randn(len(seen), 1)
    return rlrec.Decision(actions, value=seen[:, 1], extras={"step": steps})
