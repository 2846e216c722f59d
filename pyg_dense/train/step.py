"""One optimisation step."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_dense.ops.numerics import can_read_values
from pyg_dense.tasks import Task
from pyg_dense.train.cuda_graph import CUDAGraphRunner
from pyg_dense.train.recipes import Recipe


class TrainingStep:
    """Forward, backward, clipping and the update, as one CUDA graph if ``capture`` is set.

    In a process group, the graph ends after the backward pass, and one all-reduce averages the gradients.
    ``DistributedDataParallel`` would do that in hooks, which keep the backward pass out of a graph.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        task: Task,
        recipe: Recipe,
        bf16: bool = False,
        capture: bool = True,
    ) -> None:
        self.model, self.optimizer, self.task, self.recipe, self.bf16 = model, optimizer, task, recipe, bf16
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
        self.forward_options = {"return_error": True} if getattr(model, "has_auxiliary_loss", False) else {}
        self.learning_rate = torch.zeros((), device=self.parameters[0].device)
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        if self.world_size > 1:
            for tensor in (*model.parameters(), *model.buffers()):
                dist.broadcast(tensor.detach(), 0)
        self.runner = CUDAGraphRunner(self._run_step, capture)

    def __call__(self, batch: Data, learning_rate: float, norm_momentum: float | None = None) -> Tensor:
        """The loss, still on the device."""
        if norm_momentum is not None:
            for norm in self.norms:
                norm.momentum = norm_momentum
        self.learning_rate.fill_(learning_rate)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        loss, flat_grads = self.runner(batch, norm_momentum)
        if flat_grads is not None:
            dist.all_reduce(flat_grads)
            grads = flat_grads.div_(self.world_size).split([p.numel() for p in self.parameters])
            for parameter, grad in zip(self.parameters, grads, strict=True):
                parameter.grad = grad.view_as(parameter).to(parameter)
            self._update_parameters()
        return loss.clone()

    def _run_step(self, batch: Data) -> tuple[Tensor, Tensor | None]:
        """The loss; and in a process group the concatenated gradients, which are not yet applied."""
        self.optimizer.zero_grad()
        # Fabric's precision plugin would also round the positions to bfloat16.
        with torch.autocast(batch.pos.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            output = self.model(batch, **self.forward_options)
        output, auxiliary_loss = output if isinstance(output, tuple) else (output, 0)
        loss = self.task.compute_loss(output, batch, self.recipe.label_smoothing) + auxiliary_loss
        loss.backward()
        if self.world_size > 1:
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
            return loss.detach(), torch.cat([grad.flatten() for grad in grads])
        self._update_parameters()
        return loss.detach(), None

    def _update_parameters(self) -> None:
        if self.recipe.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.recipe.max_grad_norm)
        groups = self.optimizer.param_groups
        if not can_read_values(self.learning_rate):
            # A graph reads the rate from the device. The copies keep that out of the optimiser's state_dict.
            self.optimizer.param_groups = [g | {"lr": self.learning_rate, "capturable": True} for g in groups]
        try:
            self.optimizer.step()
        finally:
            self.optimizer.param_groups = groups
