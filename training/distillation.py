"""The objective of `oblivion distill`: a student learns a teacher's whole distribution at each labelled token.

The teacher is a fusion, a host model joined by donors, and the student is a copy of that host. Both have the host's
vocabulary, so they read the very same batch. Only one chunk of either's logits is in memory at a time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..base_loss import IGNORED, cap_logits, shift_left
from ..oblivion_vote import VoteInputs, tokens_per_vote_chunk
from ..utils.models import on_device_of
from .objective import ModelInputs, NextTokenObjective, StepBatch
from .ranks import world_size


class DistillationObjective(NextTokenObjective):
    """The student's KL divergence from the teacher, mixed with its cross-entropy on the labels.

    A batch has `label_weights`, which is the cross-entropy's share of the loss in each of its rows.

    Args:
        student: The model that trains, without its wrappers.
        teacher: A fusion of the same host. It is never changed.
        autocast: The precision in which the student's head runs, as the rest of it does.
    """

    def __init__(self, student: PreTrainedModel, teacher: PreTrainedModel, autocast: torch.autocast) -> None:
        self.student = student
        self.teacher = teacher
        self.autocast = autocast

    def loss(self, batch: StepBatch) -> Tensor:
        inputs = dict(batch.inputs)
        targets = shift_left(inputs.pop("labels"))
        label_weights = inputs.pop("label_weights")[:, None].expand_as(targets)
        has_label = (targets != IGNORED).cpu()
        teacher_inputs = self._teacher_head_inputs(inputs, has_label)
        student_states = self._student_states(batch.model, inputs)[has_label]
        total = self._summed_loss(student_states, teacher_inputs, targets[has_label], label_weights[has_label])
        # The count is that of all ranks, whose gradients will be averaged.
        return total * world_size() / torch.as_tensor(batch.step_labels, device=total.device).clamp_min(1)

    @torch.no_grad()
    def _teacher_head_inputs(self, inputs: ModelInputs, has_label: Tensor) -> Tensor | VoteInputs:
        head_inputs = self.teacher.base_model(**on_device_of(self.teacher, inputs)).head_inputs
        if isinstance(head_inputs, Tensor):
            return head_inputs[has_label]
        return head_inputs.map(lambda tensor: tensor[has_label])

    def _student_states(self, wrapped_student: torch.nn.Module, inputs: ModelInputs) -> Tensor:
        """The final hidden states. The call goes through the wrappers, which several ranks need."""
        outputs = []
        with self.student.get_decoder().register_forward_hook(lambda stack, args, output: outputs.append(output[0])):
            wrapped_student(**inputs, logits_to_keep=1)
        return outputs[0]

    def _summed_loss(
        self, states: Tensor, teacher_inputs: Tensor | VoteInputs, targets: Tensor, label_weights: Tensor
    ) -> Tensor:
        """The loss over all tokens, as a tensor whose backward pass gives the right gradients.

        Each chunk's gradients are taken at once, so that its logits can go. Recomputing them in the backward pass, as
        the plain loss does, would run the teacher's head twice.
        """
        head_weights = [weight for weight in self.student.get_output_embeddings().parameters() if weight.requires_grad]
        head_gradients = [torch.zeros_like(weight) for weight in head_weights]
        state_gradients = []
        total = states.new_zeros((), dtype=torch.float32)

        size = tokens_per_vote_chunk(self.teacher.config.vocab_size)
        chunks = zip(
            states.detach().split(size),
            teacher_inputs.split(size),
            targets.split(size),
            label_weights.split(size),
            strict=True,
        )
        for chunk_states, chunk_inputs, chunk_targets, chunk_weights in chunks:
            chunk_states.requires_grad_()
            loss = self._chunk_loss(chunk_states, chunk_inputs, chunk_targets, chunk_weights)
            state_gradient, *weight_gradients = torch.autograd.grad(loss, [chunk_states, *head_weights])
            state_gradients.append(state_gradient)
            for summed, gradient in zip(head_gradients, weight_gradients, strict=True):
                summed += gradient
            total += loss.detach().to(total.device)

        for tensor, gradient in zip(
            [states, *head_weights], [torch.cat(state_gradients), *head_gradients], strict=True
        ):
            total = total + _zero_with_gradient(tensor, gradient).to(total.device)
        return total

    def _chunk_loss(
        self, states: Tensor, teacher_inputs: Tensor | VoteInputs, targets: Tensor, label_weights: Tensor
    ) -> Tensor:
        with self.autocast:
            logits = cap_logits(self.student.get_output_embeddings()(states), **self.teacher.config.head)
        student = logits.log_softmax(-1, torch.float32)
        with torch.no_grad():
            teacher = self.teacher.apply_head(teacher_inputs).to(student.device).softmax(-1, torch.float32)
        divergence = F.kl_div(student, teacher, reduction="none").sum(-1)
        cross_entropy = F.nll_loss(student, targets.to(student.device), reduction="none")
        label_weights = label_weights.to(student.device)
        return ((1 - label_weights) * divergence + label_weights * cross_entropy).sum()


def _zero_with_gradient(tensor: Tensor, gradient: Tensor) -> Tensor:
    """A zero whose gradient with respect to `tensor` is `gradient`."""
    return ((tensor - tensor.detach()) * gradient).sum()
